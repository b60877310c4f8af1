# mode sparse, setting checkpoint-llvm
# The gradient of an inactive cell went with the block that a launch had activated.
import taichi as ti

SEED = 345
FROZEN = 'step'
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (20,), 'held': 'pointer-bitmasked'},
    'b': {'shape': (20,), 'held': 'pointer-bitmasked'},
    'k': {'shape': (20,), 'grad': False, 'ints_below': 20},
}


def program(loss, a, b, k):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64):
        t0 = h
        for i in range(20):
            s1 = (b[i])
            s2 = b[i]
            if a[i] < -0.28125:
                s1 = s1
            else:
                M3 = ti.Matrix([[b[i], 0.5, 0.0], [0.25, b[i], -0.5], [0.0, 0.75, 0.125]])
                M3[ti.max(0, ti.min((i // 2), 2)), i % 3] += a[i]
                s2 += M3.sum()
            b[i] = s2
        a[n % 20] *= t0

    @ti.kernel
    def score():
        for I in ti.grouped(b):
            loss[None] += b[I]

    def step(detour):
        a.fill(0.6875)
        kernel0(20, 0.8125 if detour else 0.3125)
        score()

    return step
