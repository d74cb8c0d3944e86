"""What the stages hand to each other: values, nodes, layouts and plans."""
