"""A stencil, whose adjoint scatters unless it is turned round into a gather."""

from suite.kernels.workload import Workload, filled, zeros
from suite.language import ti


def stencil(u, rate):
    """One explicit step of diffusion at a varying rate. `u` has a halo of one cell."""
    n, m = rate.shape
    u, rate, y = filled(u), filled(rate), zeros((n, m))

    @ti.func
    def laplacian(i, j):
        return u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2] - 4 * u[i + 1, j + 1]

    @ti.kernel
    def kernel():
        for i, j in y:
            y[i, j] = u[i + 1, j + 1] + rate[i, j] * laplacian(i, j)

    @ti.func
    def flux(i, j):
        result = 0.0
        if 0 <= i < n and 0 <= j < m:
            result = y.grad[i, j] * rate[i, j]
        return result

    @ti.kernel
    def by_hand():
        for i in range(-1, n + 1):
            for j in range(-1, m + 1):
                g = flux(i - 1, j) + flux(i + 1, j) + flux(i, j - 1) + flux(i, j + 1)
                if 0 <= i < n and 0 <= j < m:
                    g += y.grad[i, j] * (1 - 4 * rate[i, j])
                    rate.grad[i, j] = rate.grad[i, j] + y.grad[i, j] * laplacian(i, j)
                u.grad[i + 1, j + 1] = u.grad[i + 1, j + 1] + g

    return Workload([(kernel,)], by_hand, [u, rate], [y])
