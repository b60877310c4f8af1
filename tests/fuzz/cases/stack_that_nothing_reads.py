# mode dense, setting auto-llvm
# A stack that the LLVM back end finds dead was still asked for its size.
import taichi as ti

SEED = 345
ARRAYS = {
    'loss': {'shape': ()},
    'm': {'shape': (1, 40)},
    'v': {'shape': (1,), 'components': 3},
    'p': {'shape': (1,), 'held': 'ndarray'},
    'c': {'shape': (1,), 'grad': False},
}


def program(loss, m, v, p, c):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64, p: ti.types.ndarray()):
        t0 = 0.5
        ti.loop_config(serialize=True)
        for i in range(1, 1):
            e1 = i
            for j2, j3 in ti.ndrange(e1 % 7, (-1, 1)):
                e1 += 1
                t0 += v[ti.max(0, ti.min(e1, 0))][(2 * n)]
        p[n % 1] = t0

    def step(detour):
        kernel0(1, 1.0625, p)

    return step
