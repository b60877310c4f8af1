"""What a kernel takes from outside: its arguments, and the fields in its namespace. Each is added on first use."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

from ti_adstack.backends.interface import Bindings
from ti_adstack.backends.taichi.expressions import Code
from ti_adstack.backends.taichi.library import NAMESPACE
from ti_adstack.backends.taichi.listing import Names
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.host.generated import Parameter
from ti_adstack.ir.nodes import Buffer, Const, Container, Param
from ti_adstack.ir.types import I32, Type
from ti_adstack.memory.spans import group_of

Getter = Callable[[Bindings], Any]


def element_shape(array: Buffer) -> tuple[int, ...]:
    """The axes of a vector or matrix element are the only ones that a trace knows the length of."""
    return tuple(extent.value for extent in array.shape if isinstance(extent, Const))


class Signature:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.namespace = dict(NAMESPACE)
        self.parameters: list[Parameter] = []
        self.getters: list[Getter] = []
        self._known: dict[Hashable, Code] = {}

    def number(self, param: Param) -> Code:
        return self._argument(param, param.name or "number", operator.itemgetter(param), param.type)

    def array(self, buffer: Buffer) -> Code:
        element = element_shape(buffer)
        rank = len(buffer.shape) - len(element)
        return self._argument(buffer, buffer.name, lambda bindings: bindings[buffer].owner, buffer.type, rank, element)

    def pool(self, buffer: Buffer) -> Code:
        space, type = pool = group_of(buffer)
        return self._argument(pool, f"{space}_{type}", lambda bindings: bindings[buffer].owner, type, 1)

    def offset(self, buffer: Buffer) -> Code:
        return self._argument((buffer, "offset"), f"{buffer.name}_at", lambda bindings: bindings[buffer].offset, I32)

    def stride(self, stack: Buffer, layout: StackLayout) -> Code:
        """The stacks of one loop share it."""
        return self._argument(
            (layout.loop_of(stack), stack.shape), "stride", functools.partial(layout.stride, stack), I32
        )

    def field(self, buffer: Buffer) -> Code:
        return self._global(buffer, buffer.name, buffer.handle.field)

    def node(self, container: Container) -> Code:
        return self._global(container, f"{container.kind}_cells", container.handle)

    def _argument(self, key: Hashable, wish: str, get: Getter, type: Type, *shape: Any) -> Code:
        if key not in self._known:
            self._known[key] = Code(self.names.fresh(wish))
            self.parameters.append(Parameter(self._known[key].text, type, *shape))
            self.getters.append(get)
        return self._known[key]

    def _global(self, key: Hashable, wish: str, value: Any) -> Code:
        if key not in self._known:
            self._known[key] = Code(self.names.fresh(wish))
            self.namespace[self._known[key].text] = value
        return self._known[key]
