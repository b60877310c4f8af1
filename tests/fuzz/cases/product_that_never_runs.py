# mode arrays, setting workers-taichi
# Taichi aborts on the product, though nothing reaches it.
import taichi as ti

SEED = 846
ARRAYS = {
    'loss': {'shape': ()},
    'b': {'shape': (65,), 'held': 'tensor'},
    'm': {'shape': (65, 9), 'held': 'ndarray'},
    'c': {'shape': (65,), 'grad': False, 'held': 'ndarray'},
    'k': {'shape': (65,), 'grad': False, 'ints_below': 65, 'held': 'numpy'},
}


def program(loss, b, m, c, k):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64, b: ti.types.ndarray(), m: ti.types.ndarray(), c: ti.types.ndarray(), k: ti.types.ndarray()):
        t0 = ti.max(h, (0.125 * ti.cast(n, ti.f64)))

    @ti.kernel
    def kernel1(n: ti.i32, h: ti.f64, b: ti.types.ndarray(), c: ti.types.ndarray(), k: ti.types.ndarray()):
        for i in range(65):
            s3 = 1.0
            for j4 in range(n % 7):
                loss[None] -= c[k[j4]]
            if (0.5) <= 0.59375:
                continue
            ti.atomic_mul(b[64 - i], 1.0 + 0.25 * ti.sin(s3))

    def step(detour):
        r = 0.25 * loss[None]
        kernel1(37, r, b, c, k)

    return step
