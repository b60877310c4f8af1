"""A reverse-mode number. Plain floats stand for constants."""

import itertools
import math

TIE = 1e-9
LARGEST_VALUE = 1e4
LARGEST_ADJOINT = 1e6

_clock = itertools.count()


class Discard(Exception):
    """The program has no gradient that rounding leaves alone, so it tests nothing."""


def _operator(rule):
    def method(self, other):
        return rule(self, other) if isinstance(other, (Number, int, float)) else NotImplemented

    return method, lambda self, other: rule(other, self)


def value_of(x):
    return x.value if isinstance(x, Number) else x


def _add(a, b):
    return Number(value_of(a) + value_of(b), (a, 1.0), (b, 1.0))


def _subtract(a, b):
    return Number(value_of(a) - value_of(b), (a, 1.0), (b, -1.0))


def _multiply(a, b):
    x, y = value_of(a), value_of(b)
    return Number(x * y, (a, y), (b, x))


def _divide(a, b):
    x, y = value_of(a), value_of(b)
    return Number(x / y, (a, 1 / y), (b, -x / y / y))


def _power(a, b):
    x, y = value_of(a), value_of(b)
    by_exponent = x**y * math.log(x) if isinstance(b, Number) else 0.0
    return Number(x**y, (a, y * x ** (y - 1)), (b, by_exponent))


def less(a, b):
    x, y = value_of(a), value_of(b)
    computed = isinstance(a, Number) or isinstance(b, Number)
    # A number and its copy tie under any rounding.
    if computed and a is not b and abs(x - y) <= TIE * max(1.0, abs(x)):
        raise Discard("tie")
    return x < y


class Number:
    __slots__ = ("born", "slopes", "value")

    def __init__(self, value, *slopes):
        if not abs(value) <= LARGEST_VALUE:
            raise Discard("blow-up")
        self.value = value
        self.slopes = slopes  # (operand, partial derivative) pairs
        self.born = next(_clock)

    __add__, __radd__ = _operator(_add)
    __sub__, __rsub__ = _operator(_subtract)
    __mul__, __rmul__ = _operator(_multiply)
    __truediv__, __rtruediv__ = _operator(_divide)
    __pow__, __rpow__ = _operator(_power)
    __lt__, __gt__ = _operator(less)
    __ge__, __le__ = _operator(lambda a, b: not less(a, b))

    def __neg__(self):
        return Number(-self.value, (self, -1.0))


def _unary(function, slope):
    def apply(a):
        if not isinstance(a, Number):
            return function(a)
        return Number(function(a.value), (a, slope(a.value)))

    return apply


sin = _unary(math.sin, math.cos)
cos = _unary(math.cos, lambda x: -math.sin(x))
tanh = _unary(math.tanh, lambda x: 1 - math.tanh(x) ** 2)
exp = _unary(math.exp, math.exp)
log = _unary(math.log, lambda x: 1 / x)
sqrt = _unary(math.sqrt, lambda x: 0.5 / math.sqrt(x) if x else math.inf)


def atan2(a, b):
    y, x = value_of(a), value_of(b)
    return Number(math.atan2(y, x), (a, x / (x * x + y * y)), (b, -y / (x * x + y * y)))


def minimum(a, b):
    return a if less(a, b) else b


def maximum(a, b):
    return a if less(b, a) else b


def absolute(a):
    return -a if less(a, 0.0) else a


def away_from_integers(a):
    """The value of `a`, for an operation that jumps at each integer."""
    if isinstance(a, Number) and abs(a.value - round(a.value)) <= TIE:
        raise Discard("tie")
    return value_of(a)


def backpropagate(seeds):
    """Maps every number that the (output, adjoint) pairs depend on to its adjoint."""
    adjoints = {}
    pending = [output for output, _ in seeds]
    while pending:
        number = pending.pop()
        if isinstance(number, Number) and number not in adjoints:
            adjoints[number] = 0.0
            pending.extend(operand for operand, _ in number.slopes)
    for output, seed in seeds:
        if isinstance(output, Number):
            adjoints[output] += seed
    for number in sorted(adjoints, key=lambda n: -n.born):
        adjoint = adjoints[number]
        if not abs(adjoint) <= LARGEST_ADJOINT:
            raise Discard("blow-up")
        if adjoint:  # Zero contributes zero, even through an infinite slope.
            for operand, slope in number.slopes:
                if isinstance(operand, Number):
                    adjoints[operand] += adjoint * slope
    return adjoints
