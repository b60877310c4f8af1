"""The whole kernel, and how the iterations of each parallel loop are shared out.

Taichi's loop runs over workers, and each worker over its iterations: one block of them on the CPU, and every
`workers`-th on a GPU. Where no iteration on a GPU cares which worker it has, Taichi's loop runs over the iterations.

On a GPU, Taichi's loop always has a constant range. Any other would take a launch of its own to work out, and so would
whatever is computed between the loops.
"""

import functools
import math
from collections.abc import Sequence

from ti_adstack.backends.taichi.control import ControlWriter
from ti_adstack.backends.taichi.expressions import Code, call, infix, literal
from ti_adstack.backends.taichi.library import NAMESPACE
from ti_adstack.backends.taichi.listing import Names
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.host.generated import KernelSource
from ti_adstack.ir.nodes import Const, Op, Program, Region, Space, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Parallel, Worker
from ti_adstack.ir.types import I32

_GPU_BLOCK = 128  # threads


def needs_worker(loop: Op) -> bool:
    return any(isinstance(op, Worker) or (op.buffer and op.buffer.space is Space.STACK) for op in loop.nested())


class KernelWriter(ControlWriter):
    def __init__(self, program: Program, stacks: StackLayout, deterministic: bool, names: Names | None = None) -> None:
        """Programs that are to share a kernel share their `names`."""
        super().__init__(program, stacks, names or Names(NAMESPACE))
        self.program, self.is_cpu, self.deterministic = program, stacks.device.is_cpu, deterministic
        self.worker = literal(I32, 0)

    def write(self) -> KernelSource:
        name = self.signature.names.fresh(f"{self.program.name}_generated")
        self.region(self.program.body)
        return KernelSource(name, self.signature.parameters, self.out.lines or ["    pass"], self.signature.namespace)

    def write_worker(self, op: Worker) -> None:
        self.values[op.results[0]] = self.worker

    def write_parallel(self, op: Parallel) -> None:
        self.in_parallel = True
        if op.cells:
            self._over_cells(op)
        elif self.is_cpu or self.deterministic or needs_worker(op) or not _is_constant(op):
            self._over_workers(op)
        else:
            self.out.add(f"ti.loop_config(block_dim={_GPU_BLOCK})")
            self._over_range(op, self._count(op))
        self.in_parallel, self.worker, self.stack_bases, self.zero = False, literal(I32, 0), {}, None

    def loop_body(self, body: Region) -> list[Code]:
        if self.in_parallel and not self.zero and any(self.fenced.intersection(op.results) for op in body.walk()):
            self.zero = self.declare("zero", call("hidden_zero"))
        return super().loop_body(body)

    def _over_cells(self, op: Parallel) -> None:
        assert op.cells
        indices = [self.fresh(param.name or "i") for param in op.body.params]
        self.values.update(zip(op.body.params, indices, strict=True))
        with self.out.block(f"for {', '.join(map(str, indices))} in {self.signature.node(op.cells)}"):
            if needs_worker(op):
                self._enter_worker(op, self.declare("worker", call("ti.global_thread_idx")))
            self.loop_body(op.body)

    def _over_workers(self, op: Parallel) -> None:
        assert op.workers
        worker, workers = self.fresh("worker"), self[op.workers]
        self.out.add(f"ti.loop_config(block_dim={1 if self.is_cpu else _GPU_BLOCK})")
        threads, count = self.stacks.device.threads, self._count(op)
        most = workers if self.is_cpu else min(threads, int(count.text)) if _is_constant(op) else threads
        with self.out.block(f"for {worker} in range({most})"):
            self._enter_worker(op, worker)
            count = count if count.text.isdigit() else self.declare("count", count)
            if self.is_cpu:
                first, end = (call("share_start", count, k, workers) for k in (worker, f"{worker} + 1"))
                (self._over_rows if len(op.args) > 1 else self._over_range)(op, first, end)
                return
            turn, turns = self.fresh("turn"), f"({count} - 1 - {worker}) // {workers} + 1"
            with self.out.block(f"for {turn} in range(ti.select({worker} < {workers}, {turns}, 0))"):
                self._iteration(op, self.declare(_counter_name(op), Code(f"{turn} * {workers} + {worker}")))

    def _enter_worker(self, op: Op, worker: Code) -> None:
        self.worker = worker
        for stack in self.stacks.stacks_of(op):
            step = infix(Operator.MUL, worker, self.signature.stride(stack, self.stacks)) if self.is_cpu else worker
            self.stack_bases[stack] = self.declare(stack.name, infix(Operator.ADD, self.signature.offset(stack), step))

    def _count(self, op: Op) -> Code:
        known = math.prod(max(extent.value, 0) for extent in op.args if isinstance(extent, Const))
        factors = [call("ti.max", self[extent], 0) for extent in op.args if not isinstance(extent, Const)]
        factors += [literal(I32, known)] * (known != 1 or not factors)
        return functools.reduce(functools.partial(infix, Operator.MUL), factors)

    def _over_range(self, op: Op, *bounds: Code) -> None:
        counter = self.fresh(_counter_name(op))
        with self.out.block(f"for {counter} in {call('range', *bounds)}"):
            self._iteration(op, counter)

    def _over_rows(self, op: Op, first: Code, end: Code) -> None:
        """The last axis gets a loop of its own, which divides nothing and can be vectorised."""
        *outer, last = op.body.params
        first, end, extent = self.declare("first", first), self.declare("end", end), op.args[-1]
        is_known = isinstance(extent, Const) and extent.value > 0
        width = self[extent] if is_known else self.declare("width", call("ti.max", self[extent], 1))
        row = self.fresh("row" if len(outer) > 1 else outer[0].name or "i")
        with self.out.block(f"for {row} in range({first} // {width}, ({end} - 1) // {width} + 1)"):
            self._unflatten(op, outer, row)
            self.values[last] = self.fresh(last.name or "i")
            columns = f"ti.max({first} - {row} * {width}, 0), ti.min({end} - {row} * {width}, {width})"
            with self.out.block(f"for {self[last]} in range({columns})"):
                self.loop_body(op.body)

    def _iteration(self, op: Op, flat: Code) -> None:
        self._unflatten(op, op.body.params, flat)
        self.loop_body(op.body)

    def _unflatten(self, op: Op, indices: Sequence[Value], flat: Code) -> None:
        for axis in reversed(range(1, len(indices))):
            extent = self[op.args[axis]]
            self.values[indices[axis]] = self.declare(indices[axis].name or "i", call("ti.raw_mod", flat, extent))
            flat = self.declare("row" if axis > 1 else indices[0].name or "i", call("ti.raw_div", flat, extent))
        self.values.update(dict.fromkeys(indices[:1], flat))


def _is_constant(loop: Op) -> bool:
    return all(isinstance(extent, Const) for extent in loop.args)


def _counter_name(loop: Op) -> str:
    return (loop.body.params[0].name or "i") if len(loop.args) == 1 else "iteration"
