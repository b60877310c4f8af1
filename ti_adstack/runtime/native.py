"""The `native` strategy: Taichi's own adjoint, with an `ad_stack_size` that is computed for each launch."""

import functools
from collections.abc import Callable
from typing import Any

from ti_adstack.capture import stock_survey
from ti_adstack.errors import LimitError, UnsupportedError
from ti_adstack.host import frontend, kernels, state, stock
from ti_adstack.ir.nodes import Buffer, Program, written_buffers
from ti_adstack.passes.analysis import depths, stock_faults
from ti_adstack.passes.analysis.depths import Trips

# The rest of a thread's stack is for the kernel's other locals and for its callers.
_USABLE_SHARE = 0.875
_LEAST_SIZE = 32
_FIX = 'Use a strategy other than "native" if the kernel allows one, or move trips from this loop to a parallel one.'


class NativeAdjoint:
    """Of one instantiation of a kernel. `program` comes straight from `lower`."""

    def __init__(self, kernel: Any, program: Program) -> None:
        for fault in stock_faults.faults(program):
            raise fault
        self._kernel, self._program = kernel, program
        self._compiled: dict[int, Any] = {}
        self._size_without_loops: int | None = None

    @property
    def rewritten(self) -> list[Buffer]:
        """Taichi's adjoint repeats the kernel's writes to these, since they have no gradient. The caller undoes it."""
        return [buffer for buffer in written_buffers(self._program.body) if buffer.is_users and not buffer.grad]

    def stack_bytes(self, trips: Trips) -> int:
        """An estimate from above, for all the threads that can be live at once. 0 if the size has no bound."""
        size = depths.native_stack_size(self._program, trips)
        return self._thread_bytes(_rounded_up(size)) * state.device().threads if size else 0

    def prepare(self, args: tuple, trips: Trips) -> Callable[[], None]:
        """Check and compile. Only the function that comes back touches a gradient."""
        size = self._checked_size(trips) or self._loop_free_size(args)
        # A larger size serves as well, and spares a compilation.
        size = min((known for known in self._compiled if known >= size), default=size)
        if size not in self._compiled:
            self._compiled[size] = self._compile(args, size)
        return functools.partial(_launch, self._compiled[size], args)

    def _checked_size(self, trips: Trips) -> int:
        size = depths.native_stack_size(self._program, trips)
        if size is None:
            loop = next(loop for loop, runs in depths.stacked_loops(self._program, trips) if runs is None)
            raise UnsupportedError(
                "Taichi's own autodiff needs a bound on the trips of this loop, and they depend on data.",
                loop.source.where,
                'Use a strategy other than "native" if the kernel allows one, or cap the count with ti.min(count, n).',
            )
        room = int(stock.thread_stack_bytes() * _USABLE_SHARE)
        if self._thread_bytes(size) <= room:
            has_room_to_spare = size and self._thread_bytes(_rounded_up(size)) <= room // 2
            return _rounded_up(size) if has_room_to_spare else size
        loop, _ = max(depths.stacked_loops(self._program, trips), key=lambda found: found[1] or 0)
        raise LimitError(
            f"Taichi's own autodiff needs stacks of {size:,} entries for this loop. They would take about "
            f"{self._thread_bytes(size):,} bytes, and a thread has {room:,}.",
            loop.source.where,
            _FIX,
        )

    def _loop_free_size(self, args: tuple) -> int:
        """Unrolled branches overrun the default stack too. Only a loop carries a survey, so this takes one."""
        if self._size_without_loops is None:
            survey = stock_survey.survey(frontend.capture(self._kernel, args))
            for fault in stock_faults.surveyed_faults(survey):
                raise fault
            self._size_without_loops = _rounded_up(depths.stack_size_for(survey.pushes_outside_loops))
        return self._size_without_loops

    def _thread_bytes(self, size: int) -> int:
        return size * self._entry_bytes

    @functools.cached_property
    def _entry_bytes(self) -> int:
        return depths.native_entry_bytes(self._program)

    def _compile(self, args: tuple, size: int) -> Any:
        try:
            return stock.compile_adjoint(self._kernel, args, size)
        except stock.CompileErrors as error:
            message = str(error).strip().partition("\n")[0]
            foreign = next((op for op in self._program.body.walk() if op.kind == "foreign"), None)
            construct, where = (foreign.attr, foreign.where) if foreign else ("this kernel", self._program.where)
            raise UnsupportedError(
                f"Taichi's own autodiff cannot compile the gradient of {construct}: {message}",
                where,
                "Move what needs no gradient to a kernel under ti.ad.no_grad, or write one with ti.ad.grad_for.",
            ) from error


def _launch(adjoint: Any, args: tuple) -> None:
    kernels.run_unobserved(adjoint, *args)


def _rounded_up(size: int) -> int:
    """To a power of two, so that a growing trip count costs few compilations."""
    return max(_LEAST_SIZE, 1 << (size - 1).bit_length())
