"""Sums along rows, over all pairs, and into a broadcast factor."""

from suite.kernels.workload import Workload, filled, zeros
from suite.language import ti


def row_reduce(x):
    """A nonlinear function of each row's sum."""
    n, m = x.shape
    x, y = filled(x), zeros(n)

    @ti.kernel
    def kernel():
        for i in range(n):
            total = 0.0
            for j in range(m):
                total += x[i, j]
            y[i] = ti.exp(total)

    @ti.kernel
    def by_hand():
        for i in range(n):
            total = 0.0
            for j in range(m):
                total += x[i, j]
            g = y.grad[i] * ti.exp(total)
            for j in range(m):
                x.grad[i, j] = x.grad[i, j] + g

    return Workload([(kernel,)], by_hand, [x], [y])


def pairwise(p, q):
    """Softened all-pairs potential: every thread reads every particle."""
    n, m = len(p), len(q)
    p, q, y = filled(p), filled(q), zeros(n)
    block = min(n, 512)  # divides n at every scale

    @ti.kernel
    def kernel():
        for i in range(n):
            u = 0.0
            for j in range(m):
                dx, dy = p[i, 0] - q[j, 0], p[i, 1] - q[j, 1]
                u += 1.0 / ti.sqrt(dx * dx + dy * dy + 0.1)
            y[i] = u

    @ti.kernel
    def by_hand():
        for i in range(n):
            gx, gy = 0.0, 0.0
            for j in range(m):
                dx, dy = p[i, 0] - q[j, 0], p[i, 1] - q[j, 1]
                r = 1.0 / ti.sqrt(dx * dx + dy * dy + 0.1)
                gx -= r * r * r * dx
                gy -= r * r * r * dy
            p.grad[i, 0] += y.grad[i] * gx
            p.grad[i, 1] += y.grad[i] * gy
        for j, part in ti.ndrange(m, n // block):
            gx, gy = 0.0, 0.0
            for i in range(part * block, part * block + block):
                dx, dy = p[i, 0] - q[j, 0], p[i, 1] - q[j, 1]
                r = 1.0 / ti.sqrt(dx * dx + dy * dy + 0.1)
                gx += y.grad[i] * r * r * r * dx
                gy += y.grad[i] * r * r * r * dy
            q.grad[j, 0] += gx
            q.grad[j, 1] += gy

    return Workload([(kernel,)], by_hand, [p, q], [y])


def bias(x, w):
    """A per-channel factor broadcast over images: millions of terms land on 32 gradients."""
    b, c, h, _ = x.shape
    x, w, y = filled(x), filled(w), zeros(x.shape)

    @ti.kernel
    def kernel():
        for n, k, i, j in x:
            y[n, k, i, j] = x[n, k, i, j] * w[k]

    @ti.kernel
    def by_hand():
        for n, k, i in ti.ndrange(b, c, h):
            total = 0.0
            for j in range(h):
                g = y.grad[n, k, i, j]
                x.grad[n, k, i, j] = x.grad[n, k, i, j] + g * w[k]
                total += g * x[n, k, i, j]
            w.grad[k] += total

    return Workload([(kernel,)], by_hand, [x, w], [y])
