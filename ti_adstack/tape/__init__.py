"""A list of steps and its backward pass, within a memory budget. It knows stores and commands, and not Taichi."""
