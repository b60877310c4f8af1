"""Emits the operations of one function.

In vector code a value is uniform (one scalar for all lanes), linear (the scalar of lane 0, and a constant stride) or
varying (a vector). Control flow that differs between lanes runs under a mask, and is skipped when the mask is empty.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

from ti_adstack.backends.llvm import arithmetic, printing, sparse_ops
from ti_adstack.backends.llvm.frame import Frame
from ti_adstack.backends.llvm.lanes import LaneChooser, Lanes
from ti_adstack.backends.llvm.text import Function, Operand, constant, element_of, sequence
from ti_adstack.backends.llvm.uniformity import find_uniformity
from ti_adstack.ir.nodes import Const, Op, Region, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Print, Scalar, Svd, Worker
from ti_adstack.ir.types import I32, I64


class Emitter:
    """Arithmetic. `memory` adds loads and stores, and `control` branches and loops."""

    def __init__(self, f: Function, frame: Frame, vectorised: Mapping[Op, Lanes], chooser: LaneChooser) -> None:
        self.f, self.frame, self.vectorised, self.chooser = f, frame, vectorised, chooser
        self.values: dict[Value, Operand] = {}
        self.strides: dict[Value, int] = {}  # of linear values
        # The lanes of those that come from a cast. They are linear unless it wrapped, which a valid index does not.
        self._widened: dict[Value, Operand] = {}
        self.varying: set[Value] = set()  # linear ones too
        self.blocks: set[Value] = set()
        self.places: set[Value] = set()
        self.mask: Operand | None = None
        self.lanes: Lanes | None = None
        self.prefetched: set[Hashable] = set()
        self.worker = constant("i32", 0)

    def __getitem__(self, value: Value) -> Operand:
        if isinstance(value, Const):
            return constant(element_of(value.type), value.value)
        if value not in self.values:
            self.values[value] = self.frame.read(self.f, value, element_of(value.type))
        return self.values[value]

    def vector(self, value: Value) -> Operand:
        assert self.lanes
        if value in self.varying and value in self._widened:
            return self._widened[value]
        spread = self.f.splat(self[value], self.lanes.width)
        if stride := self.strides.get(value):
            return self.f.binary("add", spread, sequence(spread.element, (k * stride for k in range(spread.lanes))))
        return spread

    def like(self, value: Value, model: Value) -> Operand:
        """A vector if `model` differs between lanes."""
        return self.vector(value) if model in self.varying else self[value]

    def across_lanes(
        self, op: Op, lanes: Lanes, first: Operand, remaining: Operand, body: Callable[[], Sequence[Operand]]
    ) -> Sequence[Operand]:
        """Emit `body` with the lanes holding the values of a counter from `first`, of which `remaining` are valid.

        A small body gets a second version for full vectors: masked accesses stream from memory at half the speed.
        """
        f, width, extent = self.f, lanes.width, op.args[lanes.counter.index]
        self.lanes, self.values[lanes.counter], self.strides[lanes.counter] = lanes, first, 1
        self.varying, self.blocks, self.places = find_uniformity(op, lanes.counter, width, self.chooser.affine)

        def version(is_full: bool) -> Sequence[Operand]:
            self.mask, self.prefetched = constant("i1", 1, width), set()
            if not is_full:
                self.mask = f.binary("icmp slt", sequence("i32", range(width)), f.splat(remaining, width))
            return body()

        if isinstance(extent, Const) and extent.value % width == 0:
            results = version(True)
        elif lanes.is_long and lanes.is_light and not (isinstance(extent, Const) and extent.value < width):
            results = f.branch(f.binary("icmp sge", remaining, width), lambda: version(True), lambda: version(False))
        else:
            results = version(False)
        self.lanes, self.mask, self.varying = None, None, set()
        return results

    def region(self, region: Region) -> None:
        for op in region.ops:
            results = [self.scalar(op)] if isinstance(op, Scalar) else getattr(self, "emit_" + op.name)(op)
            self.values.update(zip(op.results, results, strict=True))

    def scalar(self, op: Scalar) -> Operand:
        [result] = op.results
        if result in self.blocks or result in self.places:
            self.strides[result] = int(result in self.places)
            return arithmetic.emit(self.f, op, [self.f.extract(self[arg], constant("i32", 0)) for arg in op.args])
        if result in self.varying:
            if (stride := self._stride(op)) is None:
                return arithmetic.emit(self.f, op, [self.vector(arg) for arg in op.args])
            self.strides[result] = stride
            if op.operator is Operator.CAST or any(arg in self._widened for arg in op.args):
                self._widened[result] = arithmetic.emit(self.f, op, [self.vector(arg) for arg in op.args])
        return arithmetic.emit(self.f, op, [self[arg] for arg in op.args])

    def _stride(self, op: Op) -> int | None:
        if op.results[0].type.is_float or any(self[arg].lanes for arg in op.args):
            return None
        strides, last = [self.strides.get(arg, 0) for arg in op.args], op.args[-1]
        match op.operator:
            case Operator.ADD:
                return strides[0] + strides[1]
            case Operator.SUB:
                return strides[0] - strides[1]
            case Operator.MUL if isinstance(last, Const):
                return strides[0] * last.value
            case Operator.CAST if (last.type, op.results[0].type) == (I32, I64):
                return strides[0]
        return None

    def emit_worker(self, op: Worker) -> Sequence[Operand]:
        return [self.worker]

    def emit_svd(self, op: Svd) -> Sequence[Operand]:
        entries = [self.like(arg, op.results[0]) for arg in op.args]
        return arithmetic.call_helper(self.f, "svd", "svd3", [entries], len(op.results), constant("i32", op.sweeps))

    emit_tree_call, emit_over_pieces = sparse_ops.emit_call, sparse_ops.emit_over_pieces

    def emit_print(self, op: Print) -> Sequence[Operand]:
        printing.emit(self.f, op, [self[arg] for arg in op.args])
        return ()
