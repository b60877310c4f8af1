"""Runs one DiffTaichi program, unchanged and headless, for a few steps of its training."""

import contextlib
import functools
import importlib
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from suite.language import ti
from suite.measure import median_of


@dataclass(frozen=True)
class Program:
    parameters: tuple  # the fields that it optimises
    entry: str = "main"
    arguments: tuple = ()
    has_tape: bool = True  # or else functions named forward and backward


PROGRAMS = {
    "diffmpm": Program(("weights", "bias")),
    "mass_spring": Program(("weights1", "bias1", "weights2", "bias2"), arguments=("2", "train")),
    "billiards": Program(("init_x", "init_v"), entry="optimize"),
    "wave": Program(("initial",)),
    "diffmpm3d": Program(("weights", "bias"), has_tape=False),
}


class _Enough(Exception):
    """Leaves the program's optimisation loop."""


def measure(name, folder, peer, arch, steps):
    """A step is all that happens inside one Tape, with the clearing of gradients and the backward pass."""
    program, times, first = PROGRAMS[name], [], {}
    if peer == "ti_adstack":
        import ti_adstack

        ti_adstack.install()
    module = _load(name, Path(folder), arch)
    began = 0.0

    def begin(action, *arguments):
        nonlocal began
        ti.sync()
        began = time.perf_counter()
        return action(*arguments)

    def end(action, *arguments):
        result = action(*arguments)
        ti.sync()
        times.append(time.perf_counter() - began)
        if not first:
            gradients = [getattr(module, field).grad.to_numpy().tolist() for field in program.parameters]
            first.update(first_seconds=times.pop(), loss=module.loss[None], gradients=gradients)
        if len(times) == steps:
            raise _Enough
        return result

    if program.has_tape:
        enter, leave = ti.ad.Tape.__enter__, ti.ad.Tape.__exit__
        ti.ad.Tape.__enter__ = lambda tape: begin(enter, tape)
        ti.ad.Tape.__exit__ = lambda tape, *error: leave(tape, *error) if error[0] else end(leave, tape, *error)
    else:
        module.forward = functools.partial(begin, module.forward)
        module.backward = functools.partial(end, module.backward)
    try:
        with contextlib.suppress(_Enough):
            getattr(module, program.entry)()
    finally:
        yield {**first, **median_of("seconds", times)}


def _load(name, folder, arch):
    _go_headless(folder)
    init = ti.init
    ti.init = lambda **config: init(
        **{**config, "arch": getattr(ti, arch), "enable_fallback": False, "offline_cache": False}
    )
    random.seed(0)
    np.random.seed(0)
    sys.dont_write_bytecode = True  # leaves the checkout as it was
    sys.path.insert(0, str(folder))
    sys.argv = [f"{name}.py", *PROGRAMS[name].arguments]
    module = importlib.import_module(name)
    if name == "diffmpm":
        module.visualize = lambda *_: None
    if name == "diffmpm3d":
        _fix_first_weights(module)
    return module


def _fix_first_weights(module):
    """diffmpm3d draws them with ti.randn, whose values depend on which thread runs the loop."""
    init = module.init

    def repeatable_init(*arguments):
        init(*arguments)
        module.weights.from_numpy(np.float32(0.01 * np.random.randn(*module.weights.shape)))

    module.init = repeatable_init


class _Window:
    """Some programs draw inside their Tape, where a mock that records its calls would take most of the time."""

    def __init__(self, *_, **__):
        pass

    def __call__(self, *_, **__):
        return self

    def __getattr__(self, _):
        return self


def _go_headless(folder):
    """Windows and plots do nothing. Of OpenCV, only reading and resizing wave's target picture matter."""
    ti.GUI = _Window
    for name in ("matplotlib", "matplotlib.pyplot"):
        sys.modules[name] = mock.MagicMock()
    sys.modules["cv2"] = mock.MagicMock(
        imread=lambda name: np.rot90(ti.tools.imread(str(folder / name), 3))[..., ::-1],
        resize=lambda image, dsize, **_: image if dsize is None else _nearest(image, *dsize),
    )


def _nearest(image, width, height):
    return image[np.ix_(np.arange(height) * image.shape[0] // height, np.arange(width) * image.shape[1] // width)]
