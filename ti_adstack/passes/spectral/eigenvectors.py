"""Replaces a result of `ti.sym_eig` that is not a decomposition of its matrix.

Taichi's closed forms lose half their digits near a repeated eigenvalue, and give NaN for many diagonal matrices. No
gradient could be right there. Wherever Taichi's result is accurate, it stays as it is.
"""

import math
from collections.abc import Sequence

import numpy as np

from ti_adstack.ir import formulas
from ti_adstack.ir.formulas import Formula, Matrix, atan2, cos, largest, sin, values_of, where
from ti_adstack.ir.nodes import Op, Program, Value
from ti_adstack.ir.ops import Custom, Jacobian, KnownRule
from ti_adstack.ir.rewriter import Rewriter
from ti_adstack.ir.types import F32, F64
from ti_adstack.passes.analysis.activity import Activity

_MOST_ERROR = 64  # units of rounding, summed over a matrix
_JACOBI_SWEEPS = 8


def mend_eigenvectors(program: Program) -> Program:
    found = {op for op in program.body.walk() if isinstance(op, Custom) and op.rule is KnownRule.SYM_EIG}
    if not found:
        return program
    activity = Activity(program)
    in_jacobians = {op for op in found if any(isinstance(outer, Jacobian) for outer in activity.around[op])}
    return _Mending(activity.ops & found | in_jacobians).run(program)


class _Mending(Rewriter):
    def __init__(self, found: set[Op]) -> None:
        super().__init__()
        self.found = found

    def visit_custom(self, op: Custom) -> Sequence[Value]:
        if op not in self.found:
            return self.copy(op)
        b, args, count, type = self.b, self.map(op.args), len(op.args) - len(op.results), op.results[0].type
        size, precision = math.isqrt(count), F64 if type is F64 else F32
        a, values, q = np.split(formulas.vector(b, [b.cast(arg, precision) for arg in args]), [count, count + size])
        a, q = a.reshape(size, size), q.reshape(size, size)
        magnitude, epsilon = largest(a.flat), float(np.finfo(type.numpy).eps)
        error = abs(a @ q - q * values).sum() + abs(q.T @ q - np.eye(size, dtype=object)).sum() * magnitude
        is_symmetric = abs(a - a.T).sum() <= magnitude * math.sqrt(epsilon)
        is_accurate = (error <= magnitude * (_MOST_ERROR * epsilon)) & (magnitude > 0)

        def mended() -> list[Value]:
            vectors = _eigenvectors((a + a.T) * 0.5)
            agreements = (vectors * q).sum(axis=0)
            vectors = formulas.matrix(size, lambda i, k: where(agreements[k] < 0, -vectors[i, k], vectors[i, k]))
            return [b.cast(value, type) for value in values_of((vectors * (a @ vectors)).sum(axis=0), vectors)]

        outputs = b.branch((is_symmetric & ~is_accurate).value, mended, lambda: args[count:])
        return b.op(op, args[:count] + outputs, [result.type for result in op.results])


def _eigenvectors(a: Matrix) -> Matrix:
    """As columns, in Taichi's order: by falling eigenvalue in 2D, and by rising eigenvalue in 3D."""
    if len(a) == 2:
        angle = atan2(a[0, 1] + a[1, 0], a[0, 0] - a[1, 1]) * 0.5
        return np.array([[cos(angle), -sin(angle)], [sin(angle), cos(angle)]], object)
    identity = np.eye(3, dtype=object)
    deviator = a - identity * (a.trace() / 3)
    magnitude: Formula = largest(deviator.flat)
    # No eigenvalue of this is negative, so its singular vectors are eigenvectors.
    shifted = identity * 3 - deviator * where(magnitude == 0, 0, 1 / magnitude)
    return formulas.square(magnitude.b, magnitude.b.svd(values_of(shifted), _JACOBI_SWEEPS)[9:18])
