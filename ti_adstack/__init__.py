"""Right and fast reverse-mode autodiff for stock Taichi."""

from ti_adstack import func
from ti_adstack.api import (
    custom_derivative,
    differentiable,
    freeze,
    hessian,
    implicit,
    install,
    jacobian,
    jax_function,
    torch_function,
    uninstall,
)
from ti_adstack.derivatives.products import hvp
from ti_adstack.errors import AdstackError, AdstackWarning
from ti_adstack.reporting.report import Report, report
from ti_adstack.tools.gradcheck import gradcheck

__all__ = [
    "AdstackError",
    "AdstackWarning",
    "Report",
    "custom_derivative",
    "differentiable",
    "freeze",
    "func",
    "gradcheck",
    "hessian",
    "hvp",
    "implicit",
    "install",
    "jacobian",
    "jax_function",
    "report",
    "torch_function",
    "uninstall",
]
