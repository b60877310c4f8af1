# mode sparse, setting auto-llvm
# The old values were all zero, so their log took no bytes, and the final ones were not put back.
import taichi as ti

SEED = 203
FROZEN = 'step'
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (20,), 'held': 'dynamic'},
    'b': {'shape': (20,), 'held': 'pointer'},
    'k': {'shape': (20,), 'grad': False, 'ints_below': 20},
}


def program(loss, a, b, k):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64):
        for i in k:
            s0 = 1.0
            if (n + 2) % 2 != 0:
                for j2 in range(7):
                    s0 = ti.max(s0, a[(i - 1) % 20])
            b[i] = s0

    @ti.kernel
    def kernel1(n: ti.i32, h: ti.f64):
        a[n % 20] = b[n // 2]


    def step(detour):
        kernel0(20, 1.0625)
        kernel1(19, 0.3125)

    return step
