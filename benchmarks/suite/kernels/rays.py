"""Volume rendering: along private rays, and through a shared volume with an early exit."""

from suite.kernels.workload import Workload, filled, zeros
from suite.language import ti


def composite(density, colour):
    """Front-to-back alpha compositing along rays, as in volume rendering."""
    n, m = density.shape
    density, colour, y = filled(density), filled(colour), zeros(n)

    @ti.kernel
    def kernel():
        for i in range(n):
            light, seen = 1.0, 0.0
            for j in range(m):
                alpha = 1.0 - ti.exp(-density[i, j])
                seen += light * alpha * colour[i, j]
                light *= 1.0 - alpha
            y[i] = seen

    @ti.kernel
    def by_hand():
        for i in range(n):
            light, behind, g = 1.0, y[i], y.grad[i]
            for j in range(m):
                alpha = 1.0 - ti.exp(-density[i, j])
                behind -= light * alpha * colour[i, j]
                colour.grad[i, j] = colour.grad[i, j] + g * light * alpha
                light *= 1.0 - alpha
                density.grad[i, j] = density.grad[i, j] + g * (light * colour[i, j] - behind)

    return Workload([(kernel,)], by_hand, [density, colour], [y])


@ti.func
def _sample(volume: ti.template(), z, point):
    corner = ti.floor(point, ti.i32)
    i, j = corner
    s, t = point - corner
    near = (1 - t) * volume[z, i, j] + t * volume[z, i, j + 1]
    far = (1 - t) * volume[z, i + 1, j] + t * volume[z, i + 1, j + 1]
    return (1 - s) * near + s * far


@ti.func
def _splat(volume: ti.template(), z, point, value):
    corner = ti.floor(point, ti.i32)
    i, j = corner
    s, t = point - corner
    volume[z, i, j] += (1 - s) * (1 - t) * value
    volume[z, i, j + 1] += (1 - s) * t * value
    volume[z, i + 1, j] += s * (1 - t) * value
    volume[z, i + 1, j + 1] += s * t * value


def ray_march(density, colour, *, origin, slope, opaque):
    """Rays cross a volume slice by slice, with bilinear samples, and `break` once they are opaque."""
    n, slices = len(origin), len(density)
    density, colour, y = filled(density), filled(colour), zeros(n)
    origin, slope = filled(origin, 1, needs_grad=False), filled(slope, 1, needs_grad=False)

    @ti.kernel
    def kernel():
        for i in range(n):
            light, seen = 1.0, 0.0
            for z in range(slices):
                if light < opaque:
                    break
                point = origin[i] + z * slope[i]
                alpha = 1.0 - ti.exp(-_sample(density, z, point))
                seen += light * alpha * _sample(colour, z, point)
                light *= 1.0 - alpha
            y[i] = seen

    @ti.kernel
    def by_hand():
        for i in range(n):
            light, behind, g = 1.0, y[i], y.grad[i]
            for z in range(slices):
                if light < opaque:
                    break
                point = origin[i] + z * slope[i]
                alpha, shade = 1.0 - ti.exp(-_sample(density, z, point)), _sample(colour, z, point)
                behind -= light * alpha * shade
                _splat(colour.grad, z, point, g * light * alpha)
                light *= 1.0 - alpha
                _splat(density.grad, z, point, g * (light * shade - behind))

    return Workload([(kernel,)], by_hand, [density, colour], [y])
