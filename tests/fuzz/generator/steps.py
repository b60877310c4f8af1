"""The Python inside a Tape: launches, and what goes on between them."""

import itertools

from .kernels import mentioned
from .statements import indent


class StepWriter:
    """With `reads`, the local `r` is a float that carries a gradient through Python."""

    def __init__(self, dice, arrays, size, is_frozen, reads, is_long):
        self.dice, self.arrays, self._size = dice, arrays, size
        self._is_frozen, self._reads, self._is_long = is_frozen, reads, is_long
        self._used, self._covered = set(), set()  # The arrays that may have been touched, and surely everywhere.
        self.deactivated = set()

    def step(self, kernels):
        dice = self.dice
        order = (kernels + [dice.pick(kernels) for _ in range(dice.pick((0, 0, 1, 1, 2, 3)))])[:4]
        repeats = dice.between(2, 3) if dice.chance(25) else 1
        if self._is_long:
            repeats = dice.between(10, 20) // len(order)
        if repeats > 1:
            self._used.update(self.arrays)
        head = [f"r = 0.25 * {self._read()}"] if self._reads else []
        lines, fork = [], dice.below(len(order))
        for position, launched in enumerate(order):
            if dice.chance(30 if lines or repeats > 1 else 5):
                lines += self._write()
            if self._reads and dice.chance(60):
                lines.append(self._use_of_float())
            if position == fork and dice.chance(50):
                lines += ["if detour:", "    " + self.launch(dice.pick(kernels), is_certain=False)]
            lines.append(self.launch(launched, may_differ=position == fork))
        if repeats > 1:
            lines = [f"for _ in range({repeats}):", *indent(lines)]
        return [*head, *lines, *["loss[None] += 0.5 * r"] * self._reads]

    def launch(self, kernel, is_certain=True, may_differ=False):
        dice, size, given = self.dice, self._size, self._arrays_for(kernel)
        n = dice.pick((size, size, size // 2, min(size, 2), size - 1, dice.below(size + 1)))
        h = dice.pick(("0.3125", "-0.5625", "1.0625", *["r"] * 3 * self._reads))
        if may_differ:
            n, h = dice.pick(((f"{n // 2} if detour else {n}", h), (n, f"0.8125 if detour else {h}"), (n, h)))
        self._used.update(mentioned(self.arrays, kernel.lines), given.values())
        self._covered.update(given.get(name, name) for name in kernel.covered if is_certain)
        call = f"{kernel.name}({', '.join([str(n), h, *given.values()])})"
        return f"r = 0.5 * r + 0.125 * {call}" if kernel.returns and self._reads and dice.chance(80) else call

    def _arrays_for(self, kernel):
        """Two arrays that are alike may change places, or one may be passed for both."""
        given, specs = {name: name for name in kernel.parameters}, [self.arrays[name] for name in kernel.parameters]
        plain = [spec for spec in specs if spec.grad and not spec.zeros]
        pairs = [
            (x, y) for x, y in itertools.permutations(plain, 2) if (x.full_shape, x.held) == (y.full_shape, y.held)
        ]
        pairs = [(x.name, y.name) for x, y in pairs if x.components == y.components]
        aliases = [pair for pair in pairs if kernel.may_alias(*pair)]
        if aliases and self.dice.chance(60):
            first, second = self.dice.pick(aliases)
            given[first] = second
        elif pairs and self.dice.chance(25):
            first, second = self.dice.pick(pairs)
            given.update({first: second, second: first})
        return given

    def _element(self, spec):
        index = ", ".join(str(self.dice.below(extent)) for extent in spec.shape)
        return f"{spec.name}{'.data' * (spec.held == 'tensor')}[{index or None}]"

    def _followed(self):
        """The arrays whose elements carry their gradient into Python."""
        return [spec for spec in self.arrays.values() if spec.grad and spec.held != "tensor" and not spec.zeros]

    def _read(self):
        spec = self.dice.pick(self._followed())
        self._used.add(spec.name)
        return self._element(spec) + (f"[{self.dice.below(spec.components)}]" if spec.components else "")

    def _use_of_float(self):
        target = self.dice.pick([spec for spec in self._followed() if not spec.components])
        self._used.add(target.name)
        return self.dice.weighted(
            (3, lambda: f"r = 0.5 * r + {self._read()}"),
            (2, lambda: f"r = {self._read()} / (1.5 + r ** 2)"),
            (4, lambda: f"{self._element(target)} {self.dice.pick(('=', '+=', '*='))} 0.75 * r"),
            (1, lambda: f"{self._element(target)} += 0.21875"),
            (1, lambda: f"{target.name}.to_numpy()"),
        )()

    def _write(self):
        """A constant goes only to an element of an array that earlier launches touched everywhere or nowhere."""
        dice, hidden = self.dice, ("numpy", "tensor") * self._is_frozen  # A replay could not repeat a write to those.
        specs = [spec for spec in self.arrays.values() if spec.shape and not spec.zeros and spec.held not in hidden]
        # Taichi cannot empty a list that hangs from the root.
        trees = [spec for spec in specs if spec.is_sparse and (spec.held, len(spec.shape)) != ("dynamic", 1)]
        if trees and dice.chance(50):
            spec = dice.pick(trees)
            self.deactivated.add(spec.name)
            self._used.add(spec.name)
            self._covered.discard(spec.name)
            return [f"{spec.name}.parent({1 + ('pointer' in spec.held)}).deactivate_all()"]
        scalars = [spec for spec in specs if not spec.components]
        choices = [spec for spec in scalars if spec.name in self._covered or not spec.grad] * 4
        choices += [spec for spec in scalars if spec.name not in self._used]
        if choices and dice.chance(65):
            spec = dice.pick(choices)
            return [f"{self._element(spec)} = {0 if spec.ints_below else 0.4375}"]
        if not (fillable := [spec for spec in specs if spec.held != "tensor"]):
            return []
        spec = dice.pick(fillable)
        self._used.add(spec.name)
        self._covered.update([] if spec.is_sparse else [spec.name])
        return [f"{spec.name}.fill({0 if spec.ints_below else 0.6875})"]
