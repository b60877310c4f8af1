"""Tiled Gaussian splatting: every pixel blends, front to back, the Gaussians that reach its tile."""

from suite.kernels.workload import Workload, filled, zeros
from suite.language import ti


def splatting(centre, conic, opacity, colour, *, size, tile, starts, listed, longest, faint, opaque):
    """`listed[starts[k] : starts[k + 1]]` are the Gaussians of tile k, nearest first. Only JAX needs `longest`."""
    centre, conic, colour, opacity = filled(centre, 1), filled(conic, 1), filled(colour, 1), filled(opacity)
    image, columns = zeros(size, (3,)), size[1] // tile
    first, order = ti.field(ti.i32, starts.shape), ti.field(ti.i32, listed.shape)
    first.from_numpy(starts)
    order.from_numpy(listed)

    @ti.func
    def falloff(g, d):
        return ti.exp(-0.5 * (conic[g][0] * d[0] * d[0] + conic[g][2] * d[1] * d[1]) - conic[g][1] * d[0] * d[1])

    @ti.kernel
    def kernel():
        for i, j in image:
            own, light, seen = i // tile * columns + j // tile, 1.0, ti.Vector.zero(ti.f32, 3)
            for k in range(first[own], first[own + 1]):
                g = order[k]
                alpha = opacity[g] * falloff(g, ti.Vector([i, j]) + 0.5 - centre[g])
                if alpha < faint:
                    continue
                seen += light * alpha * colour[g]
                light *= 1.0 - alpha
                if light < opaque:
                    break
            image[i, j] = seen

    @ti.kernel
    def by_hand():
        for i, j in image:
            own, light = i // tile * columns + j // tile, 1.0
            g_seen = image.grad[i, j]
            behind = g_seen.dot(image[i, j])
            for k in range(first[own], first[own + 1]):
                g = order[k]
                d = ti.Vector([i, j]) + 0.5 - centre[g]
                weight = falloff(g, d)
                alpha = opacity[g] * weight
                if alpha < faint:
                    continue
                shade = light * g_seen.dot(colour[g])
                behind -= alpha * shade
                g_alpha = shade - behind / (1.0 - alpha)
                a, b, c = conic[g]
                colour.grad[g] += light * alpha * g_seen
                opacity.grad[g] += g_alpha * weight
                conic.grad[g] -= g_alpha * alpha * ti.Vector([0.5 * d[0] * d[0], d[0] * d[1], 0.5 * d[1] * d[1]])
                centre.grad[g] += g_alpha * alpha * ti.Vector([a * d[0] + b * d[1], b * d[0] + c * d[1]])
                light *= 1.0 - alpha
                if light < opaque:
                    break

    return Workload([(kernel,)], by_hand, [centre, conic, opacity, colour], [image])
