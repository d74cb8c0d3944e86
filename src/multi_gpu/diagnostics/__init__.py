"""`verify` and `placement`, which watch a step and then undo it."""
