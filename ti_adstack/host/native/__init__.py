"""A model of Taichi's own adjoint, for `strategy="native"`: what it gets wrong, and the stack size that it needs."""
