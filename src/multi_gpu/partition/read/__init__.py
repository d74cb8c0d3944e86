"""From a traced graph to a program."""
