# mode sparse, setting stock-forward
# Without its optimiser, Taichi aborts on a whole power of a whole power.
import taichi as ti

SEED = 276
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (8,), 'held': 'pointer-bitmasked'},
    'b': {'shape': (8,), 'held': 'pointer-bitmasked'},
    'g': {'shape': (4,)},
    'c': {'shape': (8,), 'grad': False},
    'k': {'shape': (8,), 'grad': False, 'ints_below': 8},
}


def program(loss, a, b, g, c, k):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64) -> ti.f64:
        t0 = (-b[(2 * n) % 8])
        for i in a:
            s1 = a[i]
            loss[None] += ((s1 ** 2) ** 2)
        return t0

    def step(detour):
        kernel0(8, 1.0625)

    return step
