"""Tools built on the runtime: the gradient check and the PyTorch bridge."""
