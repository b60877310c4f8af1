"""Whole simulations with a loss: their data, their Taichi kernels and their JAX twins."""

NAMES = ("springs", "policy", "wave", "mpm")
