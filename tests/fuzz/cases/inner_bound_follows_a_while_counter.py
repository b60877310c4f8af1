# mode dense, setting auto-llvm
# The trips of the inner loop follow a counter that has no bound.
import taichi as ti

SEED = 356
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (9,)},
    'b': {'shape': (9,)},
    'm': {'shape': (9, 5)},
    'v': {'shape': (9,), 'components': 3},
}


def program(loss, a, b, m, v):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64):
        w2 = 0
        while w2 < 1:
            w2 += 1
            for j3 in range(-2, (w2 - 1)):
                m[(w2 + 2), (2 * w2)] = ti.min(ti.max(m[(w2 + 2), (2 * w2)] + (a[(2 * j3) % 9] if a[j3 % 9] > v[w2][3 % 3] + 0.15625 else (0.25)), -0.625), 0.8125)

    @ti.kernel
    def kernel1(n: ti.i32, h: ti.f64):
        for i in range(0):
            s4 = 0.0
            s5 = a[ti.cast(3.0 * h + 0.28125, ti.i32) % 9]
            s6 = ti.cos(m[1, ti.max(0, ti.min((n - 1), 4))])
            if (i + i) % 3 != 0:
                s4 += (ti.max((-0.375), b[i]) * h)
                if (2 * i) <= n:
                    continue
            else:
                s6 += (0.25)
            loss[None] += s4 + s5 + s6

    def step(detour):
        kernel0(8, -0.5625)
        kernel1(9, -0.5625)

    return step
