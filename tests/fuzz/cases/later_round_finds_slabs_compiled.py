# mode arrays, setting auto-llvm
# The fifth round left the fourth midway, and looked for saved values where a program with slabs would put them.
import taichi as ti

SEED = 611
ARRAYS = {
    'loss': {'shape': ()},
    'a': {'shape': (17,)},
    'b': {'shape': (17,)},
}


def program(loss, a, b):
    @ti.func
    def f(x, y, n):
        r = x
        r = ti.cos(r * x)
        return r

    @ti.kernel
    def kernel0(n: ti.i32, h: ti.f64):
        t0 = (ti.cos(b[n % 17]))
        for i in range(1, 16):
            s1 = ti.sin(h)
            s1 = b[i]
            a[(i + n) % 17] -= s1
        for i in range(1, 16):
            t0 -= (0.125 * ti.cast(i, ti.f64))
            s2 = f(a[i], a[i], (i // 2) % 4)
            s2 = s2
            b[i] -= s2
        ti.atomic_min(b[(n // 2)], t0 * b[(2 * n) % 17])

    def step(detour):
        kernel0(16, 0.3125)
        a.fill(0.6875)
        kernel0(16, 0.3125)
        a[8] = 0.4375
        if detour:
            kernel0(9, 1.0625)
        kernel0(17, 0.3125)
        a[10] = 0.4375
        kernel0(16, -0.5625)

    return step
