# mode dense, setting budget
# A refusal on the way down left the gradient of an element that only Python had touched changed.
import taichi as ti

SEED = 545
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (65,)},
    'b': {'shape': (65,)},
    'p': {'shape': (65,), 'held': 'ndarray'},
    'k': {'shape': (65,), 'grad': False, 'ints_below': 65},
}


def program(loss, a, b, p, k):
    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64, p: ti.types.ndarray()):
        for i in range(n):
            s1 = 0.0
            w2 = 0
            while True:
                w2 += 1
                if w2 > 18:
                    break
                for j3 in range(1):
                    s1 = ti.cos(s1 * b[2 * j3])
            p[n % 65] -= s1


    def step(detour):
        r = 0.25
        for _ in range(2):
            kernel0(62, r, p)
            b[60] *= 0.75

    return step
