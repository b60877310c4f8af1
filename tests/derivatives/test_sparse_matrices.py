"""`hessian` and `jacobian`, against dense finite differences of the program's own forward values, in f64."""

import numpy as np
import pytest
import taichi as ti

import ti_adstack
from ti_adstack import limits
from ti_adstack.derivatives.sparse import assembly
from ti_adstack.errors import LimitError, OptionError, UnsupportedError

POINTS, CELLS = 6, 5


@pytest.fixture(scope="module", autouse=True)
def started(start_for_module):
    start_for_module({"default_fp": ti.f64})


def flat(fields):
    return np.concatenate([field.to_numpy().ravel() for field in fields])


def evaluator(function, inputs, outputs):
    def evaluate(point):
        start = 0
        for field, before in zip(inputs, originals, strict=True):
            field.from_numpy(point[start : start + before.size].reshape(before.shape))
            start += before.size
        for field in outputs:
            if not any(field is other for other in inputs):
                field.fill(0)
        function()
        values = flat(outputs)
        for field, before in zip(inputs, originals, strict=True):
            field.from_numpy(before)
        return values

    originals = [field.to_numpy() for field in inputs]
    return evaluate, flat(inputs)


def check_jacobian(function, inputs, outputs):
    got = ti_adstack.jacobian(function, outputs=outputs, inputs=inputs)
    f, x = evaluator(function, inputs, outputs)
    want = np.stack([(f(x + step) - f(x - step)) / 2e-6 for step in np.eye(len(x)) * 1e-6], axis=1)
    np.testing.assert_allclose(got.toarray(), want, atol=1e-7 * np.abs(want).max())
    return got


def check_hessian(function, inputs, loss, h=1e-4):
    got = ti_adstack.hessian(function, loss=loss, inputs=inputs)
    f, x = evaluator(function, inputs, [loss])
    steps, want = np.eye(len(x)) * h, np.zeros((len(x), len(x)))

    def second(step):
        return (f(x + step) - 2 * middle + f(x - step))[0] / h**2

    middle = f(x)
    diagonal = [second(step) for step in steps]
    for i, j in zip(*np.triu_indices(len(x)), strict=True):
        want[i, j] = want[j, i] = (second(steps[i] + steps[j]) - diagonal[i] - diagonal[j]) / 2
    np.testing.assert_allclose(got.toarray(), want, atol=2e-5 * np.abs(want).max())
    assert (got != got.T).nnz == 0
    return got


@ti.data_oriented
class Mesh:
    """Triangles with random corners, some of them twice the same point."""

    def __init__(self):
        self.x = ti.Vector.field(2, float, POINTS, needs_grad=True)
        self.force = ti.Vector.field(2, float, POINTS, needs_grad=True)
        self.strain = ti.Matrix.field(2, 2, float, CELLS, needs_grad=True)
        self.stiffness, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        self.corners, self.counts = ti.Vector.field(3, int, CELLS), ti.field(int, CELLS)

    def shuffle(self, seed):
        random = np.random.default_rng(seed)
        self.x.from_numpy(random.normal(size=(POINTS, 2)))
        corners = np.array([random.permutation(POINTS)[:3] for _ in range(CELLS)], np.int32)
        corners[0, 2] = corners[0, 0]
        self.corners.from_numpy(corners)
        self.counts.from_numpy(random.integers(0, 4, CELLS, np.int32))
        self.stiffness[None] = 1.3

    @ti.func
    def edges(self, c):
        edges = ti.Matrix.zero(float, 2, 2)
        for k in range(2):
            edges[:, k] = self.x[self.corners[c][k + 1]] - self.x[self.corners[c][0]]
        return edges

    @ti.func
    def density(self, F):
        return self.stiffness[None] * ti.sqrt(1 + F.norm_sqr()) + ti.sin(F.determinant())

    @ti.kernel
    def elastic(self):
        for c in self.corners:
            self.loss[None] += self.density(self.edges(c))

    @ti.kernel
    def deform(self):
        for c in self.corners:
            self.strain[c] = ti.tanh(self.edges(c))

    @ti.kernel
    def stored(self):
        for c in self.corners:
            self.loss[None] += self.density(self.strain[c])

    def chained(self):
        self.deform()
        self.strain[1] = [[1, 2], [3, 4]]
        self.stored()

    @ti.kernel
    def contacts(self):
        for i, j in ti.ndrange(POINTS, POINTS):
            if i < j:
                gap = (self.x[i] - self.x[j]).norm() - 1.5
                if gap < 0:
                    self.loss[None] -= self.stiffness[None] * gap**3

    @ti.kernel
    def neighbours(self):
        """A function of a sum, a recurrence that loads, one that does not, and a function of the total."""
        total = 0.0
        for c in self.corners:
            density, v = 0.0, self.x[c][0]
            for k in range(self.counts[c]):
                other = self.x[self.corners[c][k]]
                density += ti.exp(-(other - self.x[c]).norm_sqr())
                v = ti.sin(v * other[1])
            for _ in range(self.counts[c]):
                v = ti.cos(v) * v
            total += density**2 + v
        self.loss[None] = ti.sin(total)

    @ti.kernel
    def step(self):
        for i in self.x:
            self.force[i] = -ti.sin(self.x[i])
        for c in self.corners:
            pull = self.edges(c)[:, 0] * self.density(self.edges(c))
            self.force[self.corners[c][0]] += pull
            self.force[self.corners[c][1]] -= pull
        for i in self.x:
            self.x[i] += 0.05 * self.force[i]

    def rollout(self):
        self.step()
        self.step()
        self.elastic()


@pytest.fixture(scope="module")
def mesh():
    return Mesh()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("energy", ["elastic", "chained", "contacts", "neighbours", "rollout"])
def test_the_hessian_of_a_random_mesh(mesh, energy, seed):
    mesh.shuffle(seed)
    check_hessian(getattr(mesh, energy), [mesh.x, mesh.stiffness], mesh.loss)


@pytest.mark.parametrize("seed", range(3))
def test_the_jacobian_of_a_step_in_place(mesh, seed):
    mesh.shuffle(seed)
    check_jacobian(mesh.step, [mesh.stiffness, mesh.x], [mesh.x, mesh.force])


def test_fields_and_gradients_are_left_as_they_were(mesh):
    mesh.shuffle(0)
    fields = [mesh.x, mesh.force, mesh.strain, mesh.loss]
    for field in fields:
        field.grad.fill(3)
    before = flat([*fields, *(field.grad for field in fields)])

    def failing():
        mesh.rollout()
        raise KeyError

    ti_adstack.hessian(mesh.rollout, loss=mesh.loss, inputs=[mesh.x, mesh.stiffness])
    ti_adstack.hessian(mesh.chained, loss=mesh.loss, inputs=[mesh.x, mesh.stiffness])
    with pytest.raises(KeyError):
        ti_adstack.jacobian(failing, outputs=[mesh.x], inputs=[mesh.x])
    np.testing.assert_array_equal(flat([*fields, *(field.grad for field in fields)]), before)


def test_a_pattern_is_found_once_while_it_holds(mesh, monkeypatch):
    made, original = [], assembly.SparsityPattern.__init__
    monkeypatch.setattr(assembly.SparsityPattern, "__init__", lambda *args: made.append(original(*args)))
    for seed, stiffness, count in ((7, 1, 1), (7, 2, 1), (8, 2, 2)):
        mesh.shuffle(seed)
        mesh.stiffness[None] = stiffness
        ti_adstack.hessian(mesh.elastic, loss=mesh.loss, inputs=[mesh.x, mesh.stiffness])
        assert len(made) == count


def test_a_hessian_where_no_machine_code_can_run(mesh, monkeypatch):
    monkeypatch.setattr(assembly, "has_machine_code", lambda: False)
    mesh.shuffle(9)
    check_hessian(mesh.elastic, [mesh.x], mesh.loss)


def test_too_many_terms_are_refused(mesh, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HESSIAN_TERMS", 20)
    mesh.shuffle(10)
    with pytest.raises(LimitError, match="more than 20 terms"):
        ti_adstack.hessian(mesh.elastic, loss=mesh.loss, inputs=[mesh.x])


def test_projection_clamps_the_eigenvalues_of_each_block():
    x, loss = ti.field(float, 4, needs_grad=True), ti.field(float, (), needs_grad=True)
    x.from_numpy(values := np.array([0.3, -1.0, 2.0, 0.5]))

    @ti.kernel
    def energy():
        for i in range(3):
            loss[None] += x[i] ** 2 * x[i + 1]

    want = np.zeros((4, 4))
    for i in range(3):
        eigenvalues, vectors = np.linalg.eigh([[2 * values[i + 1], 2 * values[i]], [2 * values[i], 0]])
        want[i : i + 2, i : i + 2] += vectors * np.maximum(eigenvalues, 0) @ vectors.T
    got = ti_adstack.hessian(energy, loss=loss, inputs=[x], project=True)
    np.testing.assert_allclose(got.toarray(), want, atol=1e-12)


def test_an_energy_of_singular_values_at_rest_and_away_from_it():
    F, loss = ti.Matrix.field(2, 2, float, 1, needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def energy():
        for c in F:
            _, S, _ = ti.svd(F[c])
            loss[None] += ti.log(S[0, 0]) ** 2 + ti.log(S[1, 1]) ** 2

    for start, step in (([[1, 0], [0, 1]], 1e-3), ([[1.2, 0.3], [-0.4, 0.7]], 1e-4)):
        F[0] = start
        check_hessian(energy, [F], loss, step)


def test_ndarrays_and_arguments():
    x, y = ti.Vector.ndarray(2, float, 3), ti.ndarray(float, 3, needs_grad=True)
    x._set_grad(ti.Vector.ndarray(2, float, 3))
    x.from_numpy(np.arange(6.0).reshape(3, 2))

    @ti.kernel
    def apply(x: ti.types.ndarray(), y: ti.types.ndarray(), order: ti.types.ndarray(), scale: float):
        for i in y:
            y[i] = scale * x[order[i]][0] * x[i][1]

    check_jacobian(lambda: apply(x, y, np.array([2, 0, 1], np.int32), 0.5), [x], [y])


def test_a_loop_over_active_cells():
    x, loss = ti.field(float, needs_grad=True), ti.field(float, (), needs_grad=True)
    ti.root.pointer(ti.i, 3).dense(ti.i, 2).place(x, x.grad)
    x[2], x[3] = 2, 3

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += (x[i] + 1) ** 3

    assert ti_adstack.hessian(energy, loss=loss, inputs=[x]).diagonal().tolist() == [0, 0, 18, 24, 0, 0]


def test_dense_coupling_is_refused_at_its_line(monkeypatch):
    x, loss = ti.field(float, 200_000, needs_grad=True), ti.field(float, (), needs_grad=True)
    x.fill(1)

    @ti.kernel
    def of_a_sum():
        total = 0.0
        for i in x:
            total += x[i]
        loss[None] = total**2

    @ti.kernel
    def all_pairs():
        for i, j in ti.ndrange(3000, 3000):
            loss[None] += x[i] * x[j]

    with pytest.raises(LimitError, match=r"(?s)couples 200,000 elements.*for i in x.*hvp"):
        ti_adstack.hessian(of_a_sum, loss=loss, inputs=[x])
    monkeypatch.setattr(limits, "MAX_DENSE_ENTRIES", 2**20)
    with pytest.raises(LimitError, match=r"(?s)runs 9,000,000 times.*ti.ndrange.*hvp"):
        ti_adstack.hessian(all_pairs, loss=loss, inputs=[x])


def test_what_cannot_be_followed_is_refused(mesh):
    @ti.ad.grad_replaced
    def block():
        mesh.deform()

    def through_python():
        mesh.stiffness[None] = mesh.x[0][0]
        mesh.elastic()

    functions = {
        "grad_replaced": lambda: (block(), mesh.stored()),
        "through Python": through_python,
        "derivative of its own": lambda: mesh.elastic.grad(),
    }
    for message, function in functions.items():
        with pytest.raises(UnsupportedError, match=message):
            ti_adstack.hessian(function, loss=mesh.loss, inputs=[mesh.x])


def test_bad_arguments(mesh):
    for message, arguments in {
        "must be a list": {"inputs": mesh.x},
        "with a gradient": {"inputs": [mesh.counts]},
        "twice": {"inputs": [mesh.x, mesh.x]},
        "one element": {"loss": mesh.force},
        "among the inputs": {"inputs": [mesh.loss]},
    }.items():
        with pytest.raises(OptionError, match=message):
            ti_adstack.hessian(mesh.elastic, **{"loss": mesh.loss, "inputs": [mesh.x], **arguments})


def test_sums_on_the_taichi_back_end():
    x, loss = ti.field(float, 3, needs_grad=True), ti.field(float, (), needs_grad=True)
    x.fill(0.5)

    @ti_adstack.differentiable(backend="taichi")
    @ti.kernel
    def energy():
        for i in x:
            loss[None] += x[i] ** 2 * x[(i + 1) % 3]

    assert ti_adstack.jacobian(energy, outputs=[loss], inputs=[x]).toarray().tolist() == [[0.75] * 3]
