"""Which values must be hidden from CUDA's compilers, so that every kernel rounds them alike.

Taichi marks all CUDA code as unsafe maths, even without `fast_math`. LLVM and the driver then fuse products with sums,
and regroup them, according to what else uses each one. That differs between a forward pass and its adjoint. Neither can
see through an exclusive or of the bits with a zero that is known only at run time.
"""

from ti_adstack.ir import semantics
from ti_adstack.ir.nodes import Const, Op, Region, Value
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import Store
from ti_adstack.ir.types import F32, F64

# The routines of the others may end in a product.
_PRODUCTS = frozenset({Operator.MUL, Operator.DIV, Operator.SQRT, *semantics.TRANSCENDENTAL})
# Nothing is fused with the first. The second is an adjoint's own arithmetic, which may round as it likes.
_HARMLESS_USES = frozenset({*semantics.COMPARISONS, Operator.SCALE})


def hides_divisor(op: Op) -> bool:
    """Divisions that are seen to share one become products with its reciprocal. So each gets a zero of its own."""
    return op.operator is Operator.DIV and op.results[0].type in (F32, F64) and not isinstance(op.args[1], Const)


def fenced_values(body: Region) -> set[Value]:
    products: set[Value] = set()
    at_risk: set[Value] = set()
    for op in body.walk():
        if op.operator in _PRODUCTS and op.results[0].type in (F32, F64):
            products.update(op.results)
        if not (op.operator in _HARMLESS_USES or isinstance(op, Store)):
            at_risk.update(op.args, *(region.yields for region in op.regions))
    return products & at_risk
