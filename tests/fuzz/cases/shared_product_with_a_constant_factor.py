# mode dense, setting auto-llvm
# The adjoint needs no old value of these products, so nothing is recorded.
import taichi as ti

SEED = 332
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (3,)},
    'b': {'shape': (3,)},
    'm': {'shape': (3, 40)},
    'p': {'shape': (3,), 'held': 'ndarray'},
    'q': {'shape': (3, 40), 'held': 'ndarray'},
}


def program(loss, a, b, m, p, q):

    @ti.kernel
    def kernel1(n: ti.i32, h: ti.f64):
        for I in ti.grouped(a):
            s6 = h
            ti.atomic_mul(b[I[0]], 1.0 + 0.25 * ti.sin((s6 * s6)))
            ti.atomic_mul(b[2], 1.0 + 0.25 * ti.sin(s6))

    def step(detour):
        kernel1(3, 0.3125)

    return step
