"""The ways in which a program is differentiated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    strategy: str = "auto"
    backend: str = "auto"
    deterministic: bool = False
    tight_budget: bool = False

    @property
    def may_refuse(self):
        return self.strategy == "recompute" or self.tight_budget

    def options(self, expected):
        options = {"strategy": self.strategy, "backend": self.backend, "deterministic": self.deterministic}
        if self.tight_budget:
            # Too little to save each of the 8-byte elements that the launches overwrite.
            options["memory_budget"] = max(512, 5 * expected.elements_written)
        return options


SETTINGS = {
    **{
        f"{strategy}-{backend}": Setting(strategy, backend)
        for strategy in ("auto", "stack", "checkpoint", "recompute")
        for backend in ("llvm", "taichi")
    },
    "deterministic": Setting(deterministic=True),
    "budget": Setting(tight_budget=True),
}

# Runs only stock Taichi's forward pass, which checks the generator and the oracle.
FORWARD = "forward"


def select(choice, number):
    """The names of the settings for program `number`. `choice` is "all", "rotate" or one name."""
    names = list(SETTINGS)
    return {"all": names, "rotate": [names[number % len(names)]]}.get(choice, [choice])
