"""Kernels and simulations as functions of PyTorch and JAX. Only the modules named after a framework import it."""
