"""Takes over the functions of `ti.linalg` while a Tape is open. In a block, and outside a Tape, they are Taichi's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import taichi as ti

from ti_adstack.derivatives.linalg import builders, matrices, solvers, vectors
from ti_adstack.errors import UnsupportedError, calling_line
from ti_adstack.host import linalg, state
from ti_adstack.host.patches import Patches
from ti_adstack.session.dispatch import dispatcher
from ti_adstack.session.python.flows import exits_of

Original = Callable[..., Any]

_Matrix, _Builder, _Solver = ti.linalg.SparseMatrix, ti.linalg.SparseMatrixBuilder, ti.linalg.SparseSolver
_RULES: dict[tuple[type, str], Callable[..., Any]] = {
    (_Matrix, "__add__"): matrices.add,
    (_Matrix, "__iadd__"): matrices.add,
    (_Matrix, "__sub__"): matrices.subtract,
    (_Matrix, "__isub__"): matrices.subtract,
    (_Matrix, "__mul__"): matrices.multiply,
    (_Matrix, "__rmul__"): matrices.multiply,
    (_Matrix, "__matmul__"): matrices.matmul,
    (_Matrix, "transpose"): matrices.transpose,
    (_Matrix, "__getitem__"): matrices.get_entry,
    (_Matrix, "__setitem__"): matrices.set_entry,
    (_Matrix, "build_from_ndarray"): matrices.from_triplets,
    (_Builder, "build"): builders.build,
    (_Solver, "solve"): solvers.solve,
    (ti.linalg.SparseCG, "__init__"): solvers.start_iteration,
    (ti.linalg.SparseCG, "solve"): solvers.iterate,
}
_IN_PLACE = ("__iadd__", "__isub__", "__setitem__", "build_from_ndarray", "build")


def attach(patches: Patches) -> None:
    for (owner, name), rule in _RULES.items():
        patches.around(owner, name, functools.partial(_by_rule, rule, name in _IN_PLACE))
    patches.replace(_Matrix, "follows_floats", True)
    for name in ("compute", "factorize"):
        patches.around(_Solver, name, _factorise)
    for owner in (_Matrix, _Builder, _Solver):
        patches.around(owner, "__init__", _construct)
    for owner in (ti.ScalarField, ti.MatrixField, ti.ScalarNdarray, ti.VectorNdarray, ti.MatrixNdarray):
        patches.around(owner, "to_numpy", _to_numpy)
    linalg.around_solver(patches, ti.linalg.MatrixFreeCG, functools.partial(_matrix_free, True))
    linalg.around_solver(patches, ti.linalg.MatrixFreeBICGSTAB, functools.partial(_matrix_free, False))
    linalg.around_taped_calls(patches, _in_place_of_call)


def _by_rule(rule: Callable[..., Any], is_in_place: bool, original: Original, *args: Any, **keywords: Any) -> Any:
    def run() -> Any:
        with dispatcher.suspended():
            return original(*vectors.plain(args), **{name: vectors.plain(value) for name, value in keywords.items()})

    if journal := dispatcher.journal_for_solve():
        if not journal.stores.device.is_cpu:
            reason = "gradients through sparse matrices are served on the CPU only."
            raise UnsupportedError(reason, calling_line(), "Put the solve in a ti_adstack.implicit block.")
        before = getattr(args[0], "adstack_node", None)
        result = rule(journal, run, *inspect.signature(original).bind(*args, **keywords).arguments.values())
        if is_in_place and isinstance(args[0], _Builder) and before:
            del args[0].adstack_node
        return result
    if is_in_place:
        vars(args[0]).pop("adstack_node", None)
    return original(*args, **keywords)


def _factorise(original: Original, solver: Any, sparse_matrix: Any) -> None:
    original(solver, sparse_matrix)
    journal = dispatcher.journal_for_solve()
    is_wanted = (journal or dispatcher.registry.has_gradients) and state.device().is_cpu
    node = matrices.node_of(sparse_matrix, journal) if journal else None
    solver.adstack_factors = solvers.Factorisation(solver, sparse_matrix, node) if is_wanted else None


def _construct(original: Original, instance: Any, *args: Any, **keywords: Any) -> None:
    original(instance, *args, **keywords)
    state.runtime().adstack_has_matrices = True
    if isinstance(instance, _Builder):
        instance.adstack_capacity = args[2] if len(args) > 2 else keywords.get("max_num_triplets", 0)


def _to_numpy(original: Original, memory: Any, *args: Any, **keywords: Any) -> Any:
    """`to_numpy`, whose array carries a gradient if the program has sparse matrices."""
    values, runtime = original(memory, *args, **keywords), state.runtime()
    if memory.grad is None or not dispatcher.is_plainly_taping or values.dtype.kind != "f":
        return values
    journal = dispatcher.journal_for_solve() if hasattr(runtime, "adstack_has_matrices") else None
    source = vectors.node_of(memory, journal) if journal else None
    node = vectors.ArrayNode(journal, values, source.add) if journal and source else None
    vectors.exports_of(runtime.target_tape).append((node, calling_line()))
    if node:
        exits_of(runtime.target_tape).note_followed()
    return vectors.following(values, node) if node else values


def _matrix_free(is_symmetric: bool, original: Original, operator: Any, b: Any, x: Any, *settings: Any) -> Any:
    run = functools.partial(original, operator, b, x, *settings)
    is_valid = isinstance(x, ti.ScalarField) and isinstance(b, ti.ScalarField) and 1 <= len(x.shape) <= 3
    if not (is_valid and x.shape == b.shape and x.dtype == b.dtype and (journal := dispatcher.journal_for_solve())):
        return run()
    from ti_adstack.derivatives.linalg import operators

    return operators.solve(journal, run, operator, b, x, is_symmetric)


def _in_place_of_call(kernel: Any, args: tuple) -> Callable[[], Any] | None:
    rule = builders.fill if linalg.has_builder(args) else None
    rule = vectors.call_with_ndarrays if any(map(vectors.is_followed, args)) else rule
    if rule is None or not (
        dispatcher.installed is not None or hasattr(kernel, "adstack_options") or dispatcher.journal
    ):
        return None

    def call() -> Any:
        journal = dispatcher.journal_for_solve(kernel)
        assert journal
        return rule(journal, kernel, args)

    return call
