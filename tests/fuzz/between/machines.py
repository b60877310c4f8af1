"""What the programs run on: Taichi, with or without ti_adstack, and an oracle in complex numbers."""

import numpy as np
import taichi as ti

from .programs import ROUNDS, SIZE

X, K = np.array([0.3, -0.8, 0.6, 1.1]), 0.7
TABLE = np.linspace(-1, 1, 24).reshape(4, 6)
FIELD, ARRAY = ti.template(), ti.types.ndarray()


@ti.data_oriented
class OnTaichi:
    """It needs `default_fp=ti.f64`."""

    def __init__(self):
        self.x, self.y, self.z = (ti.field(ti.f64, SIZE, needs_grad=True) for _ in range(3))
        self.k, self.loss, self.last = (ti.field(ti.f64, (), needs_grad=True) for _ in range(3))
        self.d, self.array = ti.field(ti.f64, SIZE), ti.ndarray(ti.f64, SIZE, needs_grad=True)
        self.table, self.constant = TABLE.copy(), float

    def gradients(self, program):
        """Of `x` and `k`, in each round."""
        code, found = compile(program, "<program>", "exec"), []
        self.array.grad.fill(0)
        for r in range(ROUNDS):
            self.x.from_numpy(X + r / 10)
            self.d.from_numpy(X**2)
            self.k[None], self.table[:] = K, TABLE
            for memory in (self.y, self.z, self.array):
                memory.fill(0)
            with ti.ad.Tape(self.loss):
                exec(code, {"m": self, "r": r})
            found.append([*self.x.grad.to_numpy(), self.k.grad[None]])
        return found

    def log(self, *values):
        return f"{values}"

    def set_again(self, parameter):
        parameter[None] = K

    def fill_again(self, parameter):
        parameter.fill(K)

    @ti.kernel
    def mix(self, target: FIELD, source: FIELD):
        for i in target:
            target[i] += self.k[None] * ti.sin(source[i] + self.d[i])

    @ti.kernel
    def bend(self, state: FIELD):
        for i in state:
            state[i] = ti.cos(state[i] * self.k[None])

    @ti.kernel
    def scale(self, state: FIELD, factor: ti.f64):
        for i in state:
            state[i] *= ti.sin(factor)

    @ti.kernel
    def score(self, source: FIELD, weight: ti.f64):
        for i in source:
            self.loss[None] += weight * source[i] ** 2

    @ti.kernel
    def score_with_race(self, source: FIELD):
        for i in source:
            self.last[None] = source[i]
            self.loss[None] += ti.sin(source[i])

    @ti.kernel
    def weigh(self, source: FIELD, weights: ARRAY):
        for i in source:
            self.loss[None] += weights[i] * source[i]

    @ti.kernel
    def weigh_and_log(self, source: FIELD, table: ARRAY, log: ARRAY):
        for i in source:
            log[i] = source[i]
            self.loss[None] += table[1, i] * source[i]

    @ti.kernel
    def spread(self, source: FIELD, array: ARRAY):
        for i in source:
            array[i] += 3 * source[i]

    @ti.kernel
    def score_array(self, array: ARRAY):
        for i in array:
            self.loss[None] += 2 * array[i]

    @ti.kernel
    def norm(self, source: FIELD) -> ti.f64:
        total = 0.0
        for i in source:
            total += source[i] ** 2
        return total


class _Field:
    def __init__(self, values):
        self.values = np.array(values, complex)

    def __getitem__(self, index):
        return self.values[() if index is None else index]

    def __setitem__(self, index, value):
        self.values[() if index is None else index] = value

    def fill(self, value):
        self.values[...] = value

    from_numpy = fill

    def to_numpy(self):
        return self.values.real


class Oracle:
    """The derivative is the imaginary part, after a tiny imaginary step."""

    constant = staticmethod(np.real)

    def __init__(self, x, k):
        self.x, self.y, self.z, self.d, self.array = map(_Field, (x, 0 * X, 0 * X, X**2, 0 * X))
        self.k, self.loss, self.table = _Field(k), _Field(0), TABLE.copy()

    @staticmethod
    def gradients(program):
        def slope(r, direction):
            *x, k = [*(X + r / 10), K] + 1e-30j * direction
            exec(program, {"m": (machine := Oracle(x, k)), "r": r})
            return machine.loss[None].imag * 1e30

        return [[slope(r, direction) for direction in np.eye(SIZE + 1)] for r in range(ROUNDS)]

    def log(self, *values):
        pass

    set_again = fill_again = log

    def mix(self, target, source):
        target.values += self.k[None] * np.sin(source.values + self.d.values)

    def bend(self, state):
        state.values = np.cos(state.values * self.k[None])

    def scale(self, state, factor):
        state.values *= np.sin(factor)

    def score(self, source, weight):
        self.loss.values += weight * self.norm(source)

    def score_with_race(self, source):
        self.loss.values += np.sin(source.values).sum()

    def weigh(self, source, weights):
        self.loss.values += weights[:SIZE] @ source.values

    def weigh_and_log(self, source, table, log):
        self.weigh(source, table[1])

    def spread(self, source, array):
        array.values += 3 * source.values

    def score_array(self, array):
        self.loss.values += 2 * array.values.sum()

    def norm(self, source):
        return (source.values**2).sum()
