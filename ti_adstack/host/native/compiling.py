"""Taichi's own adjoint of a kernel, compiled apart from the user's `kernel.grad`."""

import os
import sys
from typing import Any

from taichi.lang.exception import TaichiCompilationError

from ti_adstack.host import kernels, state

# Errors of Taichi's C++ passes arrive as RuntimeError.
CompileErrors = (TaichiCompilationError, RuntimeError)

_CUDA_LOCAL_MEMORY = 512 * 2**10
_GPU_STACKS = 2**30  # bytes for all threads, which any card can spare
_UNLIMITED_THREAD_STACK = 2 * 2**20  # what glibc gives a thread where the limit is off


def compile_adjoint(kernel: Any, args: tuple, stack_size: int) -> Any:
    """A kernel for `run_unobserved`, compiled without being launched.

    Taichi hashes the configuration, `ad_stack_size` included, into the key of both its caches. A kernel keeps its first
    key, so later launches find this compilation whatever the configuration is by then.
    """
    adjoint, program = kernels.new_kernel(kernel.func, reverse=True, like=kernel), state.runtime().prog
    # The size was worked out for the code that these optimisations leave.
    with state.configured(ad_stack_size=stack_size, advanced_optimization=True, cfg_optimization=True):
        built = adjoint.compiled_kernels[adjoint.ensure_compiled(*args)]
        program.compile_kernel(program.config(), program.get_device_caps(), built)
    return adjoint


def thread_stack_bytes(budget: int) -> int:
    """The size of the stack on which one of Taichi's threads runs."""
    if not state.device().is_cpu:
        # The driver reserves it for every thread that the GPU can hold, however few are launched.
        return min(max(budget, _GPU_STACKS) // state.device().threads, _CUDA_LOCAL_MEMORY)
    if sys.platform != "linux":
        return 2**20 if os.name == "nt" else 2**19
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return _UNLIMITED_THREAD_STACK if limit == resource.RLIM_INFINITY else limit
