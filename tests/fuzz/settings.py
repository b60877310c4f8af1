"""The ways in which a program is differentiated."""

import contextlib
import os
import random
from dataclasses import dataclass
from unittest import mock

from guard_pages import all_memory_guarded

import ti_adstack
from ti_adstack.backends.llvm.lanes import LaneChooser
from ti_adstack.backends.taichi import library
from ti_adstack.errors import BudgetError, UnsupportedError
from ti_adstack.host import generated, state
from ti_adstack.passes.transforms import schedule

ARCH = os.environ.get("TI_ADSTACK_TEST_ARCH", "cpu")


@dataclass(frozen=True)
class Setting:
    strategy: str = "auto"
    backend: str = "auto"
    deterministic: bool = False
    forward: str = "auto"
    checks: bool = False  # for races and for values that are not finite, neither of which programs have
    tight_budget: bool = False
    cpu: str = ""
    as_if_large: bool = False  # several workers and private copies, which programs this small would never get
    as_if_gpu: bool = False  # a GPU's schedule, stacks and copies, run on the CPU
    any_lanes: bool = False  # each program gets a random loop across its lanes, whatever that costs
    guard_pages: bool = False

    def excuses(self, error):
        if isinstance(error, BudgetError):
            return self.tight_budget
        return self.strategy == "recompute" and isinstance(error, UnsupportedError)

    @contextlib.contextmanager
    def installed(self, budget):
        """`budget` is a tight one for the program. It stays installed, which keeps what is known of the fields."""
        options = {"strategy": self.strategy, "backend": self.backend, "deterministic": self.deterministic}
        options |= {"forward": self.forward, "check_races": self.checks, "check_finite": self.checks}
        with mock.patch.dict(os.environ, TI_ADSTACK_CPU=self.cpu), contextlib.ExitStack() as patches:
            if self.as_if_large:
                patches.enter_context(
                    mock.patch.multiple(
                        schedule,
                        _OPERATIONS_PER_WORKER=1,
                        _OPERATIONS_PER_COPIED=0,
                        _MANY_TERMS=4,
                        _MANY_TERMS_ON_GPU=4,
                    )
                )
            if self.any_lanes:
                costs = random.Random(0)
                patches.enter_context(mock.patch.object(LaneChooser, "_cost", lambda *_: costs.random()))
            if self.guard_pages:
                patches.enter_context(all_memory_guarded())
            if self.as_if_gpu:
                patches.enter_context(mock.patch.object(state, "device", lambda: state.Device("cuda", False, True, 96)))
                unpooled = generated.macro(lambda key, term: (term, True))  # the CPU has no warps
                patches.enter_context(mock.patch.dict(library.NAMESPACE, warp_sum=unpooled))
            ti_adstack.install(**options, memory_budget=budget if self.tight_budget else None)
            yield


SETTINGS = {
    **{
        f"{strategy}-{backend}": Setting(strategy, backend)
        for strategy in ("auto", "stack", "checkpoint", "recompute")
        for backend in ("llvm", "taichi")
    },
    "workers-llvm": Setting(backend="llvm", as_if_large=True),
    "workers-taichi": Setting(backend="taichi", as_if_large=True),
    "gpu-schedule": Setting(as_if_large=True, as_if_gpu=True),
    "sse2": Setting(backend="llvm", cpu="sse2", as_if_large=True),
    "any-lanes": Setting(backend="llvm", any_lanes=True),
    "any-lanes-avx2": Setting(backend="llvm", cpu="avx2", any_lanes=True, as_if_large=True),
    "deterministic": Setting(deterministic=True, as_if_large=True),
    "budget": Setting(tight_budget=True),
    "budget-taichi": Setting(backend="taichi", tight_budget=True),
    "budget-workers": Setting(tight_budget=True, as_if_large=True),
    "budget-stock-forward": Setting(forward="taichi", tight_budget=True),
    "stock-forward": Setting(forward="taichi"),
    "checks": Setting(checks=True),
    "guarded": Setting("stack", "llvm", guard_pages=True),
    "guarded-lanes": Setting(backend="llvm", any_lanes=True, as_if_large=True, guard_pages=True),
    "guarded-budget": Setting(backend="llvm", tight_budget=True, as_if_large=True, guard_pages=True),
}
if ARCH != "cpu":
    SETTINGS = {name: s for name, s in SETTINGS.items() if s.backend != "llvm" and not s.as_if_gpu}

# Programs take these in turn. What most users run, and what has the most states, comes more often.
ROTATION = (*SETTINGS, *(name for name in ("auto-llvm", "budget") * 2 + ("budget-workers",) if name in SETTINGS))

# Runs only stock Taichi's forward pass, which checks the generator and the oracle.
STOCK = "stock"
