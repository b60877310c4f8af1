"""How a method comes to run after a function of Taichi's core."""

from collections.abc import Callable
from typing import Any

from taichi._lib import core

from ti_adstack.host.patches import Patches
from ti_adstack.host.recorder.recorder import Recorder


class BuilderListener:
    """A method named `on_<function>` runs after that function of Taichi's builder or core, with its arguments.

    What it returns becomes the node of the function's result.
    """

    def __init__(self, recorder: Recorder, patches: Patches) -> None:
        self.r, self.patches = recorder, patches

    def attach(self) -> None:
        for name in vars(type(self)):
            if name.startswith("on_"):
                owner = core.ASTBuilder if hasattr(core.ASTBuilder, name[3:]) else core
                self.after(owner, name[3:], getattr(self, name))

    def after(self, owner: Any, name: str, listener: Callable[..., Any]) -> None:
        if not hasattr(owner, name):  # in this version of Taichi
            return
        original, skip, remember = getattr(owner, name), int(owner is core.ASTBuilder), self.r.remember

        def call(*args: Any, **keywords: Any) -> Any:
            result = original(*args, **keywords)
            node = listener(*args[skip:], **keywords)
            if isinstance(node, list):
                for expr, element in zip(result, node, strict=True):
                    remember(expr, element)
            elif node is not None:
                remember(result, node)
            return result

        self.patches.replace(owner, name, call)
