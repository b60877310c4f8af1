"""Right and fast reverse-mode autodiff for stock Taichi."""

from ti_adstack.api import custom_derivative, differentiable, install, uninstall
from ti_adstack.errors import AdstackError, AdstackWarning
from ti_adstack.reporting.report import Report, report
from ti_adstack.tools.gradcheck import gradcheck
from ti_adstack.tools.torch_function import torch_function

__all__ = [
    "AdstackError",
    "AdstackWarning",
    "Report",
    "custom_derivative",
    "differentiable",
    "gradcheck",
    "install",
    "report",
    "torch_function",
    "uninstall",
]
