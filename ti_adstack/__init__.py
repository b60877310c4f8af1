"""Right and fast reverse-mode autodiff for stock Taichi."""

from ti_adstack.api import custom_derivative, differentiable, install, uninstall
from ti_adstack.errors import AdstackError, AdstackWarning
from ti_adstack.reporting.report import Report, report

__all__ = [
    "AdstackError",
    "AdstackWarning",
    "Report",
    "custom_derivative",
    "differentiable",
    "install",
    "report",
    "uninstall",
]
