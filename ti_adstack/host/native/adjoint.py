"""The `native` strategy: Taichi's own adjoint, with an `ad_stack_size` that is computed for each launch."""

import functools
from collections.abc import Callable
from typing import Any

from ti_adstack.capture.trace import Trace
from ti_adstack.errors import LimitError, UnsupportedError
from ti_adstack.host import kernels, state
from ti_adstack.host.native import compiling, faults, stacks
from ti_adstack.host.native.survey import survey
from ti_adstack.ir.nodes import Buffer, Program, written_buffers
from ti_adstack.ir.ops import Foreign
from ti_adstack.options import DEFAULT_BUDGET
from ti_adstack.passes.analysis.depths import Trips

# The rest of a thread's stack is for the kernel's other locals and for its callers.
_USABLE_SHARE = 0.875
_LEAST_SIZE = 32
_FIX = 'Use a strategy other than "native" if the kernel allows one, or move trips from this loop to a parallel one.'


class NativeAdjoint:
    """Taichi's own adjoint of one instance. `program` comes straight from `lower`."""

    def __init__(self, kernel: Any, trace: Trace, program: Program, budget: int = DEFAULT_BUDGET) -> None:
        self._survey, self._budget = survey(trace), budget
        for fault in faults.faults(program, self._survey):
            raise fault
        self._kernel, self._program = kernel, program
        self._compiled: dict[int, Any] = {}

    @property
    def rewritten(self) -> list[Buffer]:
        """The buffers whose writes Taichi's adjoint repeats, since they have no gradient. The caller undoes those."""
        return [buffer for buffer in written_buffers(self._program.body) if buffer.is_users and not buffer.grad]

    def stack_bytes(self, trips: Trips) -> int:
        """An estimate from above, for all the threads that can be live at once. 0 if the size has no bound."""
        size = stacks.stack_size(self._program, self._survey, trips)
        return self._thread_bytes(_rounded_up(size)) * state.device().threads if size else 0

    def prepare(self, args: tuple, trips: Trips) -> Callable[[], None]:
        """Check and compile. Only the function that comes back touches a gradient."""
        # With no loop at all, unrolled branches can still overrun the default stack.
        size = self._checked_size(trips) or _rounded_up(stacks.stack_size_for(self._survey.pushes_outside_loops))
        # A larger size serves as well, and spares a compilation.
        size = min((known for known in self._compiled if known >= size), default=size)
        if size not in self._compiled:
            self._compiled[size] = self._compile(args, size)
        return functools.partial(_launch, self._compiled[size], args)

    def _checked_size(self, trips: Trips) -> int:
        size = stacks.stack_size(self._program, self._survey, trips)
        if size is None:
            loop = next(loop for loop, runs in stacks.stacked_loops(self._program, self._survey, trips) if runs is None)
            raise UnsupportedError(
                "Taichi's own autodiff needs a bound on the trips of this loop, and they depend on data.",
                loop.source.where,
                'Use a strategy other than "native" if the kernel allows one, or cap the count with ti.min(count, n).',
            )
        room = int(compiling.thread_stack_bytes(self._budget) * _USABLE_SHARE)
        if self._thread_bytes(size) <= room:
            has_room_to_spare = size and self._thread_bytes(_rounded_up(size)) <= room // 2
            return _rounded_up(size) if has_room_to_spare else size
        loop, _ = max(stacks.stacked_loops(self._program, self._survey, trips), key=lambda found: found[1] or 0)
        raise LimitError(
            f"Taichi's own autodiff needs stacks of {size:,} entries for this loop. They would take about "
            f"{self._thread_bytes(size):,} bytes, and a thread has {room:,}.",
            loop.source.where,
            _FIX if state.device().is_cpu else f"{_FIX} A memory_budget above 1 GiB gives each thread more.",
        )

    def _thread_bytes(self, size: int) -> int:
        return size * self._entry_bytes

    @functools.cached_property
    def _entry_bytes(self) -> int:
        return stacks.entry_bytes(self._program, self._survey)

    def _compile(self, args: tuple, size: int) -> Any:
        try:
            return compiling.compile_adjoint(self._kernel, args, size)
        except compiling.CompileErrors as error:
            if isinstance(error, UnsupportedError):
                raise
            message = str(error).strip().partition("\n")[0]
            foreign = next((op for op in self._program.body.walk() if isinstance(op, Foreign)), None)
            construct, where = (foreign.construct, foreign.where) if foreign else ("this kernel", self._program.where)
            raise UnsupportedError(
                f"Taichi's own autodiff cannot compile the gradient of {construct}: {message}",
                where,
                "Move what needs no gradient to a kernel under ti.ad.no_grad, or write one with ti.ad.grad_for.",
            ) from error


def _launch(adjoint: Any, args: tuple) -> None:
    kernels.run_unobserved(adjoint, *args)


def _rounded_up(size: int) -> int:
    """The next power of two, so that a growing trip count costs few compilations."""
    return max(_LEAST_SIZE, 1 << (size - 1).bit_length())
