# mode sparse, setting auto-llvm
# The gradient of the float activated its cell, which an earlier loop then visited.
import taichi as ti

SEED = 280
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (8,), 'held': 'pointer-bitmasked', 'seeded': False},
    'b': {'shape': (8,)},
}


def program(loss, a, b):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64):
        for i in a:
            s1 = (0.125)
            e2 = n
            ti.atomic_mul(b[e2 % 8], 1.0 + 0.25 * ti.sin(s1))


    def step(detour):
        r = a[7]
        for _ in range(3):
            a.parent(2).deactivate_all()
            if detour:
                kernel0(7, r)
            r = a[5]
        loss[None] += r

    return step
