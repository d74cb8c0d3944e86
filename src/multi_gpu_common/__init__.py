"""What the wrapper, the cells and the host all need. It imports none of them, nor TensorFlow."""
