"""What the larger commands do, given typed options."""
