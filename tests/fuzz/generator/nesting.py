"""Steps that take a derivative of random kernels inside the Tape, and go on to use it."""

from ..case import ARGUMENTS
from .kernels import definition
from .statements import indent


def _sweep(name, arrays, statements):
    """A kernel with a loop over each array that has a gradient, and its call. `statements` gives each loop's body."""
    specs = [spec for spec in arrays.values() if spec.grad and spec.shape and not spec.zeros]
    body = []
    for spec in specs:
        body += [f"for I in ti.grouped({spec.name}):", *indent(statements(spec.name, "[1]" * bool(spec.components)))]
    passed = [spec for spec in specs if spec.held in ARGUMENTS]
    return [*definition(name, passed, body), ""], f"{name}({', '.join(spec.name for spec in passed)})"


def scorer(name, total, arrays):
    return _sweep(name, arrays, lambda x, entry: [f"{total}[None] += ti.sin({x}[I]{entry} + 0.25 * I[0])"])


def nested_step(writer, kernels):
    """The kernels that it adds, and its lines. The random kernels add to `energy`."""
    dice, arrays = writer.dice, writer.arrays

    is_bare = dice.chance(20)
    clears = is_bare or dice.chance(50)  # A gradient that a bare call leaves alone would seed the outer Tape.

    def descend(x, entry):
        return [f"{x}[I]{entry} -= 0.25 * ti.sin({x}.grad[I]{entry})", *[f"{x}.grad[I] *= 0.0"] * clears]

    score, call_score = scorer("score", "loss", arrays)
    use, call_use = _sweep("descend", arrays, descend)
    if is_bare:
        seed, call_seed = _sweep("seed", arrays, lambda x, entry: [f"{x}.grad[I]{entry} = ti.cos({x}[I]{entry})"])
        launch = writer.launch(dice.pick(kernels), may_differ=True)
        inner = [launch, call_seed, "energy.grad[None] = 1.0", launch.replace("(", ".grad(", 1)]
        inner.append("energy.grad[None] = 0.0")
    else:
        seed, call_seed = scorer("measure", "energy", arrays)
        launches = [writer.launch(kernel, may_differ=kernel is kernels[-1]) for kernel in kernels]
        inner = ["with ti.ad.Tape(energy, clear_gradients=False):", *indent([*launches, call_seed])]
    lines = [*inner, call_use]
    if dice.chance(40):
        lines = [f"for _ in range({dice.between(2, 4)}):", *indent(lines)]
    before, after = ([writer.launch(dice.pick(kernels))] * dice.chance(30) for _ in range(2))
    return [*seed, *use, *score], [*before, *lines, *after, call_score]
