"""The configuration under which Taichi compiles a generated kernel."""

from typing import Any

from ti_adstack.backends.taichi.tasks import needs_worker
from ti_adstack.ir.nodes import Const, Program
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Accumulate, Atomic, Cell, Parallel, Svd

_LARGE_PROGRAM = 600  # operations
_WARP = 32  # `Device.threads` counts one for each block of Taichi's grid


def settings_for(program: Program) -> dict[str, Any]:
    ops = list(program.body.walk())
    is_large = len(ops) > _LARGE_PROGRAM or any(isinstance(op, Svd) for op in ops)
    # Taichi would reuse the look-up of a cell from before it was activated.
    changes_cells = any(op.writes and (op.buffer.container or isinstance(op, Cell)) for op in ops)
    # Its optimiser changes no other float without fast_math, but would turn this into products in one pass only.
    has_powers = any(op.operator is Operator.POW and isinstance(op.args[1], Const) for op in ops)
    settings = {
        "fast_math": False,  # `scale` and the tests for NaN need IEEE arithmetic
        "debug": False,  # the program has its own checks, and its integers wrap on purpose
        "check_out_of_bound": False,
        "make_cpu_multithreading_loop": False,  # which would give 512 workers to each thread
        "advanced_optimization": not (is_large or changes_cells or has_powers),  # takes quadratic time
        # The passes have done these already, knowing which accesses can meet.
        "cfg_optimization": False,
        "cache_loop_invariant_global_vars": False,
        "make_thread_local": False,
    }
    if any(isinstance(op, (Accumulate, Atomic)) and op.buffer.is_quantised for op in ops):
        # Taichi aborts on the result of such an atomic, unless it finds that nothing uses it.
        settings |= {"advanced_optimization": True, "cfg_optimization": True}
    if any(isinstance(op, Parallel) and op.cells and needs_worker(op) for op in ops):
        # Keeps ti.global_thread_idx() below the device's count of threads.
        return {**settings, "default_gpu_block_dim": _WARP}
    return settings
