"""A reverse-mode number. Plain floats stand for constants."""

import itertools
import math
import operator

TIE = 1e-9
LARGEST_VALUE = 1e4
LARGEST_ADJOINT = 1e6

now = itertools.count().__next__


class Discard(Exception):
    """The program has no gradient that rounding leaves alone, so it tests nothing."""


def _operator(rule):
    def method(self, other):
        return rule(self, other) if isinstance(other, (Number, int, float)) else NotImplemented

    return method, lambda self, other: rule(other, self)


def value_of(x):
    return x.value if isinstance(x, Number) else x


def _binary(function, by_first, by_second):
    slopes = (by_first, by_second)

    def apply(a, b):
        value = function(value_of(a), value_of(b))
        return Number(value, (a, b), slopes) if isinstance(a, Number) or isinstance(b, Number) else value

    return apply


def _unary(function, slope):
    return lambda a: Number(function(a.value), (a,), (slope,)) if isinstance(a, Number) else function(a)


_add = _binary(operator.add, lambda x, y: 1.0, lambda x, y: 1.0)
_subtract = _binary(operator.sub, lambda x, y: 1.0, lambda x, y: -1.0)
_multiply = _binary(operator.mul, lambda x, y: y, lambda x, y: x)
_divide = _binary(operator.truediv, lambda x, y: 1 / y, lambda x, y: -x / y / y)
_power = _binary(operator.pow, lambda x, y: y * x ** (y - 1), lambda x, y: x**y * log(x))
atan2 = _binary(math.atan2, lambda y, x: x / (x * x + y * y), lambda y, x: -y / (x * x + y * y))
sin = _unary(math.sin, lambda x: cos(x))
cos = _unary(math.cos, lambda x: -sin(x))
tanh = _unary(math.tanh, lambda x: 1 - tanh(x) ** 2)
exp = _unary(math.exp, lambda x: exp(x))
log = _unary(math.log, lambda x: 1 / x)
sqrt = _unary(math.sqrt, lambda x: 0.5 / sqrt(x))


def copy(a):
    """A number with an adjoint of its own."""
    return Number(value_of(a), (a,), (lambda x: 1.0,))


def less(a, b):
    x, y = value_of(a), value_of(b)
    computed = isinstance(a, Number) or isinstance(b, Number)
    # A number and its copy tie under any rounding.
    if computed and a is not b and abs(x - y) <= TIE * max(1.0, abs(x)):
        raise Discard("tie")
    return x < y


class Number:
    __slots__ = ("born", "operands", "slopes", "value")

    def __init__(self, value, operands=(), slopes=()):
        if not abs(value) <= LARGEST_VALUE:
            raise Discard("blow-up")
        self.value, self.operands, self.born = value, operands, now()
        self.slopes = slopes  # The partial derivatives, as functions of the operands or of their values.

    __add__, __radd__ = _operator(_add)
    __sub__, __rsub__ = _operator(_subtract)
    __mul__, __rmul__ = _operator(_multiply)
    __truediv__, __rtruediv__ = _operator(_divide)
    __pow__, __rpow__ = _operator(_power)
    __lt__, __gt__ = _operator(less)
    __ge__, __le__ = _operator(lambda a, b: not less(a, b))

    def __neg__(self):
        return self * -1.0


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


def backpropagate(seeds, since=None):
    """Maps every number that the (output, adjoint) pairs depend on to its adjoint.

    With `since`, which is from `now()`, it stops at older numbers, and the adjoints can be differentiated in turn.
    """
    adjoints, oldest = {}, since or -1
    pending = [output for output, _ in seeds]
    while pending:
        number = pending.pop()
        if isinstance(number, Number) and number not in adjoints:
            adjoints[number] = 0.0
            pending += number.operands if number.born > oldest else ()
    for output, seed in seeds:
        if isinstance(output, Number):
            adjoints[output] += seed
    for number in sorted(adjoints, key=lambda n: -n.born):
        adjoint = adjoints[number]
        if not abs(value_of(adjoint)) <= LARGEST_ADJOINT:
            raise Discard("blow-up")
        if adjoint != 0 and number.born > oldest:  # Zero contributes zero, even through an infinite slope.
            at = number.operands if since else [value_of(operand) for operand in number.operands]
            for operand, slope in zip(number.operands, number.slopes, strict=True):
                if isinstance(operand, Number):
                    adjoints[operand] += adjoint * slope(*at)
    return adjoints
