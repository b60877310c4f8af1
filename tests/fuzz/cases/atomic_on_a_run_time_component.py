# mode sparse, setting stock-forward
# Taichi leaves the cell inactive, and adds to the element that all inactive cells read.
import taichi as ti

SEED = 299
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (20,)},
    'v': {'shape': (20,), 'components': 3, 'held': 'pointer'},
}


def program(loss, a, v):
    @ti.kernel
    def kernel0(n: ti.i32):
        v[n][n % 3] -= a[n]
        loss[None] += v[n][1] * v[19 - n][1]

    def step(detour):
        for n in range(0, 20, 2):
            kernel0(n)

    return step
