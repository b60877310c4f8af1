"""Assembling the Hessian of a neo-Hookean mesh, and the two passes of one implicit step on it.

The peers are a kernel derived by hand that fills Taichi's SparseMatrixBuilder, and JAX's vmap(hessian) with SciPy's
assembly. Each matrix is checked against the analytic product of the Hessian with a vector.
"""

import itertools
import sys
import time

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg
from suite import output
from suite.isolated import run_isolated
from suite.language import start, ti
from suite.measure import median_of, peak_bytes, relative_error, repeated, reset_peak, seconds, verdict

SHEAR, LAME = 1.0, 2.0
PEERS = {"ti_adstack": "ti_adstack", "by_hand": "By hand, with SparseMatrixBuilder", "jax": "JAX, with SciPy"}


class Mesh:
    """The first `count` tetrahedra of a cube of unit cells, six to a cell, with every point displaced."""

    def __init__(self, count):
        side = int(np.ceil((count / 6) ** (1 / 3)))
        grid = np.arange((side + 1) ** 3).reshape((side + 1,) * 3)
        paths = [
            np.cumsum([0, *(grid.strides[axis] // 8 for axis in axes)]) for axes in itertools.permutations(range(3))
        ]
        self.corners = (grid[:-1, :-1, :-1].reshape(-1, 1, 1) + paths).reshape(-1, 4)[:count].astype(np.int32)
        self.rest = np.indices(grid.shape).reshape(3, -1).T[: self.corners.max() + 1].astype(np.float32)
        self.inverses = np.linalg.inv(self.edges(self.rest)).astype(np.float32)
        random = np.random.default_rng(0)
        self.points = self.rest + random.uniform(-0.1, 0.1, self.rest.shape).astype(np.float32)
        self.direction = random.normal(size=self.rest.size).astype(np.float32)

    def edges(self, points):
        return (points[self.corners[:, 1:]] - points[self.corners[:, :1]]).transpose(0, 2, 1)

    def product(self):
        """Of the Hessian with `direction`, in f64."""
        F, dF = (self.edges(x.reshape(-1, 3).astype(float)) @ self.inverses for x in (self.points, self.direction))
        G, log_j = np.linalg.inv(F).transpose(0, 2, 1), np.log(np.linalg.det(F))[:, None, None]
        dP = SHEAR * dF + (SHEAR - LAME * log_j) * G @ dF.transpose(0, 2, 1) @ G
        dP += LAME * np.sum(G * dF, axis=(1, 2), keepdims=True) * G
        forces, product = self.inverses @ dP.transpose(0, 2, 1), np.zeros(self.rest.shape)
        np.add.at(product, self.corners, np.concatenate([-forces.sum(axis=1, keepdims=True), forces], axis=1))
        return product.ravel()


@ti.data_oriented
class Body:
    def __init__(self, mesh):
        self.x, self.target = (ti.Vector.field(3, ti.f32, len(mesh.points), needs_grad=True) for _ in range(2))
        self.energy, self.loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
        self.corners = ti.Vector.field(4, ti.i32, len(mesh.corners))
        self.inverses = ti.Matrix.field(3, 3, ti.f32, len(mesh.corners))
        self.x.from_numpy(mesh.points)
        self.corners.from_numpy(mesh.corners)
        self.inverses.from_numpy(mesh.inverses)

    @ti.func
    def deformation(self, t):
        c = self.corners[t]
        return ti.Matrix.cols([self.x[c[k]] - self.x[c[0]] for k in ti.static(range(1, 4))]) @ self.inverses[t]

    @ti.kernel
    def elastic(self):
        for t in self.corners:
            F = self.deformation(t)
            log_j = ti.log(F.determinant())
            self.energy[None] += SHEAR / 2 * (F.norm_sqr() - 3) - SHEAR * log_j + LAME / 2 * log_j**2

    @ti.kernel
    def inertia(self):
        for i in self.x:
            self.energy[None] += 5 * (self.x[i] - self.target[i]).norm_sqr()

    @ti.kernel
    def score(self):
        for i in self.x:
            self.loss[None] += ti.sin(self.x[i]).sum()

    @ti.kernel
    def fill(self, matrix: ti.types.sparse_matrix_builder()):
        for t in self.corners:
            F, inverse, c = self.deformation(t), self.inverses[t], self.corners[t]
            slopes = ti.Matrix([[-1, -1, -1], [1, 0, 0], [0, 1, 0], [0, 0, 1]]) @ inverse
            pulled, twist = slopes @ F.inverse(), SHEAR - LAME * ti.log(F.determinant())
            for a, b in ti.ndrange(4, 4):
                stretch = SHEAR * slopes[a, :].dot(slopes[b, :])
                for i, j in ti.static(ti.ndrange(3, 3)):
                    entry = twist * pulled[b, i] * pulled[a, j] + LAME * pulled[a, i] * pulled[b, j]
                    matrix[3 * c[a] + i, 3 * c[b] + j] += entry + stretch * (i == j)


def with_ti_adstack(mesh):
    import ti_adstack

    start("ti_adstack", "cpu")
    body = Body(mesh)

    def reorder():
        mesh.corners, mesh.inverses = (np.roll(table, 1, axis=0) for table in (mesh.corners, mesh.inverses))
        body.corners.from_numpy(mesh.corners)
        body.inverses.from_numpy(mesh.inverses)

    return lambda: ti_adstack.hessian(body.elastic, loss=body.energy, inputs=[body.x]), reorder


def with_by_hand(mesh):
    start("stock", "cpu")
    body, size = Body(mesh), mesh.points.size
    builder = ti.linalg.SparseMatrixBuilder(size, size, max_num_triplets=144 * len(mesh.corners))
    return lambda: body.fill(builder) or builder.build(), None


def with_jax(mesh):
    import jax
    import jax.numpy as jnp

    def energy(x, inverse):
        F = (x[1:] - x[0]).T @ inverse
        log_j = jnp.log(jnp.dot(F[0], jnp.cross(F[1], F[2])))
        return SHEAR / 2 * (jnp.sum(F**2) - 3) - SHEAR * log_j + LAME / 2 * log_j**2

    blocks = jax.jit(lambda x, corners, inverses: jax.vmap(jax.hessian(energy))(x[corners], inverses))
    given = [jnp.asarray(array) for array in (mesh.points, mesh.corners, mesh.inverses)]
    indices = (3 * mesh.corners[:, :, None] + np.arange(3, dtype=np.int32)).reshape(-1, 12)
    places = np.repeat(indices, 12, axis=1).ravel(), np.tile(indices, 12).ravel()
    return lambda: sparse.csr_array((np.asarray(blocks(*given)).ravel(), places), (mesh.points.size,) * 2), None


def assembly(peer, count, repeats):
    mesh = Mesh(count)
    assemble, reorder = globals()[f"with_{peer}"](mesh)
    before = reset_peak()
    yield {"first_seconds": seconds(assemble, tuple)}
    yield {**median_of("seconds", repeated(assemble, tuple, repeats)), "growth_bytes": peak_bytes() - before}
    if reorder:
        yield median_of("new_pattern_seconds", [reorder() or seconds(assemble, tuple) for _ in range(repeats)])
    if count <= 200_000:  # past that, the check would take longer than all the rest
        yield verdict(relative_error([assemble() @ mesh.direction], [mesh.product()]))


def implicit_step(count, repeats):
    """Backward Euler, by Newton's method and conjugate gradients."""
    import ti_adstack

    start("ti_adstack", "cpu")
    body, times = Body(mesh := Mesh(count)), []

    def potential():
        body.elastic()
        body.inertia()

    def newton():
        for _ in range(20):
            with ti.ad.Tape(body.energy):
                potential()
            if np.abs(gradient := body.x.grad.to_numpy().ravel()).max() < 1e-3:
                return
            matrix = ti_adstack.hessian(potential, loss=body.energy, inputs=[body.x])
            body.x.from_numpy(body.x.to_numpy() - cg(matrix, gradient, rtol=1e-4)[0].reshape(-1, 3).astype(np.float32))

    for _ in range(repeats + 1):
        body.x.from_numpy(mesh.rest)
        body.target.from_numpy(mesh.points)
        with ti.ad.Tape(body.loss):
            begun = time.perf_counter()
            with ti_adstack.implicit(potential, unknowns=[body.x], loss=body.energy):
                newton()
            body.score()
            solved = time.perf_counter()
        times.append((solved - begun, time.perf_counter() - solved))
    forward, backward = zip(*times[1:], strict=True)
    yield {**median_of("forward_seconds", forward), **median_of("backward_seconds", backward)}
    # Moving every target alike moves the solution alike.
    want = np.cos(body.x.to_numpy().astype(float)).sum(axis=0)
    yield verdict(relative_error([body.target.grad.to_numpy().astype(float).sum(axis=0)], [want]), 1e-3)


def main():
    parser = output.argument_parser(__doc__, timeout=600)
    parser.add_argument("--count", type=int, default=100_000, help="tetrahedra (%(default)s)")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--parts", nargs="+", choices=("assembly", "tenfold", "step"), default=["assembly", "tenfold", "step"]
    )
    options = parser.parse_args()
    cases = [(peer, options.count) for peer in options.peers if "assembly" in options.parts]
    cases += [("ti_adstack", 10 * options.count)] * ("tenfold" in options.parts)
    results, rows = [], []
    for peer, count in cases:
        case = {"peer": peer, "count": count, "repeats": options.repeats}
        results.append(result := {**case, **run_isolated("solvers:assembly", case, timeout=options.timeout)})
        cells = [output.cell(result, key, 1e-3) for key in ("seconds", "new_pattern_seconds", "first_seconds")]
        memory = output.cell(result, "growth_bytes", 1e6)
        rows.append([f"{PEERS[peer]}, {count:,}", *cells, memory, output.ratio(result, results[0])])
    header = ["", "ms", "with a new pattern", "first call", "growth, MB", "to the first row"]
    if rows:
        output.print_table("Assembling a Hessian, by the number of tetrahedra", header, rows)
    if "step" in options.parts:
        case = {"count": options.count, "repeats": min(options.repeats, 3)}
        step = {"peer": "ti_adstack", **case, **run_isolated("solvers:implicit_step", case, timeout=options.timeout)}
        cells = [output.cell(step, f"{name}_seconds", 1e-3) for name in ("forward", "backward")]
        output.print_table("One implicit step, in ms", ["", "forward", "backward"], [[f"{options.count:,}", *cells]])
        results.append(step)
    output.finish(options, results, ("peer", "count"))
    return output.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
