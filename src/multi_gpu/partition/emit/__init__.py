"""From a plan to the ops on each device."""
