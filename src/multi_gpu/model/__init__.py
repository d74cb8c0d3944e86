"""`to_multi_gpu`, and how the model that it returns runs its steps and calls."""
