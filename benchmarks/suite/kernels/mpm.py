"""One step of 3D MLS-MPM on a neo-Hookean solid, with lengths in cells."""

from suite.kernels.workload import Workload, filled, zeros
from suite.language import ti

# Looped over, not unrolled with ti.static, for which stock Taichi takes minutes to compile the adjoint.
# In a loop it mishandles the local vector sums, so its gradient is shown as wrong.
NEIGHBOURS = 27


@ti.func
def _neighbour(position, k):
    """The k-th grid node around a particle, the vector to it, and the quadratic spline's value and slope by axis."""
    offset = ti.Vector([k // 9, k // 3 % 3, k % 3])
    node = ti.floor(position - 0.5, ti.i32) + offset
    reach = node - position
    bend = reach - 1.5 * (offset - 1)
    spline = ti.select(offset == 1, 0.75 - reach * reach, 0.5 * bend * bend)
    return node, reach, spline, ti.select(offset == 1, -2 * reach, bend)


@ti.func
def _weight(spline):
    return spline[0] * spline[1] * spline[2]


@ti.func
def _weight_slope(spline, slope):
    return slope * ti.Vector([spline[1] * spline[2], spline[0] * spline[2], spline[0] * spline[1]])


def mpm3d(x, v, affine, deformation, *, grid, dt, mu, lame, mass_floor):
    n = len(x)
    new_x, new_v, new_affine, new_deformation = outputs = [zeros(n, a.shape[1:]) for a in (x, v, affine, deformation)]
    momentum, mass, velocity = intermediates = [zeros(grid, (3,)), zeros(grid), zeros(grid, (3,))]
    x, v, affine, deformation = inputs = [filled(a, a.ndim - 1) for a in (x, v, affine, deformation)]

    @ti.func
    def affine_momentum(p, deformed):
        identity = ti.Matrix.identity(ti.f32, 3)
        stress = mu * (deformed @ deformed.transpose() - identity) + lame * ti.log(deformed.determinant()) * identity
        return affine[p] - 4 * dt * stress

    @ti.kernel
    def to_grid():
        for p in range(n):
            deformed = deformation[p] + dt * affine[p] @ deformation[p]
            new_deformation[p] = deformed
            carried = affine_momentum(p, deformed)
            for k in range(NEIGHBOURS):
                node, reach, spline, _ = _neighbour(x[p], k)
                momentum[node] += _weight(spline) * (v[p] + carried @ reach)
                mass[node] += _weight(spline)

    @ti.kernel
    def on_grid():
        for node in ti.grouped(mass):
            velocity[node] = momentum[node] / (mass[node] + mass_floor)

    @ti.kernel
    def from_grid():
        for p in range(n):
            mean, moment = ti.Vector.zero(ti.f32, 3), ti.Matrix.zero(ti.f32, 3, 3)
            for k in range(NEIGHBOURS):
                node, reach, spline, _ = _neighbour(x[p], k)
                share = _weight(spline) * velocity[node]
                mean += share
                moment += share.outer_product(reach)
            new_x[p] = x[p] + dt * mean
            new_v[p] = mean
            new_affine[p] = 4 * moment

    @ti.kernel
    def by_hand():
        for p in range(n):
            g_x, g_mean, g_moment = new_x.grad[p], new_v.grad[p] + dt * new_x.grad[p], 4 * new_affine.grad[p]
            for k in range(NEIGHBOURS):
                node, reach, spline, slope = _neighbour(x[p], k)
                g_share = g_mean + g_moment @ reach
                velocity.grad[node] += _weight(spline) * g_share
                g_x -= _weight(spline) * (g_moment.transpose() @ velocity[node])
                g_x -= velocity[node].dot(g_share) * _weight_slope(spline, slope)
            x.grad[p] = x.grad[p] + g_x
        for node in ti.grouped(mass):
            momentum.grad[node] = velocity.grad[node] / (mass[node] + mass_floor)
            mass.grad[node] = -momentum.grad[node].dot(velocity[node])
        for p in range(n):
            deformed = new_deformation[p]
            carried = affine_momentum(p, deformed)
            g_x, g_v, g_carried = x.grad[p], v.grad[p], ti.Matrix.zero(ti.f32, 3, 3)
            for k in range(NEIGHBOURS):
                node, reach, spline, slope = _neighbour(x[p], k)
                g_share = _weight(spline) * momentum.grad[node]
                g_weight = momentum.grad[node].dot(v[p] + carried @ reach) + mass.grad[node]
                g_v += g_share
                g_carried += g_share.outer_product(reach)
                g_x -= carried.transpose() @ g_share + g_weight * _weight_slope(spline, slope)
            g_stress = -4 * dt * g_carried
            g_deformed = new_deformation.grad[p] + mu * (g_stress + g_stress.transpose()) @ deformed
            g_deformed += lame * g_stress.trace() * deformed.inverse().transpose()
            x.grad[p] = g_x
            v.grad[p] = g_v
            affine.grad[p] = affine.grad[p] + g_carried + dt * g_deformed @ deformation[p].transpose()
            deformation.grad[p] = deformation.grad[p] + g_deformed + dt * affine[p].transpose() @ g_deformed

    return Workload([(to_grid,), (on_grid,), (from_grid,)], by_hand, inputs, outputs, intermediates)
