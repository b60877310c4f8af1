"""Right and fast reverse-mode autodiff for stock Taichi."""

from ti_adstack.api import custom_derivative, differentiable, install, uninstall
from ti_adstack.errors import AdstackError, AdstackWarning

__all__ = ["AdstackError", "AdstackWarning", "custom_derivative", "differentiable", "install", "uninstall"]
