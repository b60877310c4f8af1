"""Each workload as kernels, with a hand-written adjoint. Call a builder after `ti.init`.

The hand-written adjoints are what a careful user writes with `ti.ad.grad_for`: a yardstick, not a limit.
"""

from suite.kernels.mpm import mpm3d
from suite.kernels.rays import composite, ray_march
from suite.kernels.reductions import bias, pairwise, row_reduce
from suite.kernels.splats import splatting
from suite.kernels.stencils import stencil
from suite.kernels.time_steps import mass_spring, oscillator

__all__ = [
    "bias",
    "composite",
    "mass_spring",
    "mpm3d",
    "oscillator",
    "pairwise",
    "ray_march",
    "row_reduce",
    "splatting",
    "stencil",
]
