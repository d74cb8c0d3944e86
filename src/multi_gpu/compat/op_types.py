"""The types of the ops into which TensorFlow traces control flow."""

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf")
SWITCHES = ("Case", "StatelessCase")
