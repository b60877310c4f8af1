"""Taichi's fields as buffers: their layout, their place in a sparse tree and their address."""

import dataclasses
import functools
import gc
import weakref
from typing import Any

import taichi as ti
from taichi._lib import core
from taichi.lang import impl
from taichi.lang.expr import Expr
from taichi.lang.field import ScalarField
from taichi.lang.snode import SNode

from ti_adstack import limits
from ti_adstack.errors import AdstackError, LimitError, calling_line
from ti_adstack.host import kernels, state
from ti_adstack.ir.nodes import Buffer, Container, Digit, Space, i32
from ti_adstack.ir.types import I32

_SPARSE = ("pointer", "bitmasked", "dynamic", "hash")
_QUANTISED = ("bit_struct", "quant_array")


@dataclasses.dataclass(eq=False)
class Tree:
    """One allocation of fields."""

    destroyed: bool = False
    address: int | None = None
    dependants: list[Any] = dataclasses.field(default_factory=list)  # trees of our own, which end with it


@dataclasses.dataclass(eq=False)
class FieldHandle:
    snode: Any
    tree: Tree
    byte_offset: int  # of the first element, from the start of the tree
    offsets: tuple[int, ...]  # the user's index of the first element
    named: bool = False

    @functools.cached_property
    def field(self) -> Any:
        return ScalarField(Expr(self.snode.get_expr()))

    @property
    def address(self) -> int:
        if self.tree.address is None:
            self.tree.address = kernels.run_unobserved(_address_finder(), self.field) - self.byte_offset
        return self.tree.address + self.byte_offset


@functools.cache
def _address_finder() -> Any:
    def first_address(field: ti.template()) -> ti.u64:  # type: ignore[valid-type]
        return ti.get_addr(field, [0 for _ in ti.static(field.shape)])

    return kernels.new_kernel(first_address)


class Catalogue:
    """The buffers of one Taichi program. A scalar field has one buffer, whichever kernel meets it."""

    def __init__(self) -> None:
        self._buffers: dict[int, Buffer] = {}
        self._containers: dict[int, Container] = {}
        self._trees: dict[int, Tree] = {}
        self.masked_gradients: list[Buffer] = []  # those in bitmasked cells
        self._has_lost_trees = False

    def buffer(self, snode: Any, grad: Any = None) -> Buffer:
        """`grad` is the SNode of the field's gradient, which Taichi does not show from `snode` itself."""
        if snode.id not in self._buffers:
            self._buffers[snode.id] = self._describe(snode)
        buffer = self._buffers[snode.id]
        if buffer.grad is None and grad is not None:
            buffer.grad = self.buffer(grad)
            if (cells := buffer.grad.container) and any(node.kind == "bitmasked" for node in cells.path):
                self.masked_gradients.append(buffer.grad)
        return buffer

    def known(self, snode: Any) -> Buffer | None:
        return self._buffers.get(snode.id)

    def container(self, snode: Any) -> Container | None:
        """The container of a node. None for a node with nothing sparse above it."""
        if snode.type.name == "root":
            return None
        if snode.type.name in ("place", "bit_struct"):
            return self.container(snode.parent)
        if snode.id not in self._containers:
            parent = self.container(snode.parent)
            if parent is None and snode.type.name not in _SPARSE:
                return None
            structure = (
                parent.structure if parent else Buffer("active cells", I32, (), Space.STRUCTURE, handle=SNode(snode))
            )
            kind = snode.type.name if snode.type.name in _SPARSE else "dense"
            axes, above = _axes_of(snode), _axes_of(snode.parent)
            growing = next((k for k, axis in enumerate(axes) if axis not in above), 0)
            self._containers[snode.id] = Container(
                kind, shape_of(snode), structure, SNode(snode), parent, axes, growing
            )
        return self._containers[snode.id]

    def containers(self, structure: Buffer) -> list[Container]:
        """The nodes of a sparse tree that can be active or not, each before those below it."""
        found = (self.container(node) for node in _nodes(structure.handle.ptr) if node.type.name in _SPARSE)
        return [container for container in found if container]

    def forget_tree(self, tree_id: int) -> None:
        """Trees go by their root, since Taichi hands the number of a destroyed tree to the next one."""
        tree = self._trees.setdefault(state.runtime().prog.get_snode_root(tree_id).id, Tree())
        tree.destroyed = self._has_lost_trees = True
        while tree.dependants:
            tree.dependants.pop().destroy()

    def is_destroyed(self, place: Any) -> bool:
        """`place` is Taichi's expression for a scalar field."""
        return self._has_lost_trees and self.tree_of(place.snode()).destroyed

    def tree_of(self, snode: Any) -> Tree:
        return self._trees.setdefault(_path_to(snode)[0].parent.id, Tree())

    def _describe(self, snode: Any) -> Buffer:
        path, tree = _path_to(snode), self.tree_of(snode)
        container, type, shape = self.container(snode), state.ir_type(snode.data_type()), shape_of(snode)
        byte_offset = sum(node.offset_bytes_in_parent_cell for node in path)
        is_quantised = any(node.type.name in _QUANTISED for node in path)
        return Buffer(
            snode.name() or "field",
            type,
            tuple(map(i32, shape)),
            Space.FIELD,
            handle=FieldHandle(snode, tree, byte_offset, tuple(snode.offset) or (0,) * len(shape)),
            layout=_digits(path, type.size) if container is None and not is_quantised else None,
            container=container,
            is_gradient=is_gradient(snode),
            is_quantised=is_quantised,
        )


_catalogues: weakref.WeakKeyDictionary[Any, Catalogue] = weakref.WeakKeyDictionary()


def catalogue() -> Catalogue:
    runtime = state.runtime()
    if runtime not in _catalogues:
        _catalogues[runtime] = Catalogue()
    return _catalogues[runtime]


def forget_catalogues() -> None:
    _catalogues.clear()


def new_builder() -> Any:
    """For a tree of our own, to be given to `finalize`. It is the one that `ti.root` stands for.

    Taichi crashes on a sparse tree whose nodes are not numbered in a row. Any other builder would take the numbers
    between that of the waiting root and those of the nodes that the user adds to it later.
    """
    state.runtime().materialize()
    if state.runtime().prog.get_snode_tree_size() >= limits.MAX_TREES:
        reason = f"this derivative needs fields of its own, and the program has {limits.MAX_TREES} SNode trees already."
        raise LimitError(reason, calling_line(), "Make fields before the first launch, or start afresh with ti.init.")
    return impl._root_fb


def finalize(builder: Any) -> Any:
    tree = builder.finalize()
    impl._root_fb = ti.FieldsBuilder()
    return tree


def has_gradients() -> bool:
    """Whether any field of the program has one."""
    roots = (root.ptr for root in ti.FieldsBuilder._finalized_roots())
    return any(leaf.has_adjoint() for root in roots for leaf in _leaves(root))


def is_gradient(snode: Any) -> bool:
    return snode.get_snode_grad_type() == core.SNodeGradType.ADJOINT


def known_buffer(snode: Any) -> Buffer | None:
    return catalogue().known(snode)


def buffers_of(field: Any) -> list[Buffer]:
    """A buffer for each component of a scalar, vector or matrix field."""
    members = field._get_field_members()
    grads = field.grad._get_field_members() if field.grad is not None else [None] * len(members)
    snodes = [(member.ptr.snode(), grad and grad.ptr.snode()) for member, grad in zip(members, grads, strict=True)]
    return [catalogue().buffer(snode, grad or _find_gradient(snode)) for snode, grad in snodes]


def buffer_of_snode(snode: Any) -> Buffer:
    return catalogue().buffer(snode, _find_gradient(snode))


def fields_below(snode: Any) -> list[Buffer]:
    """The fields and gradients under a node."""
    return [buffer_of_snode(leaf) for leaf in _leaves(snode)]


def neighbours(buffer: Buffer) -> list[Buffer]:
    """The fields of its kind in the same cells, such as the components of one vector. It is among them."""

    def kind(snode: Any) -> tuple:
        return snode.data_type(), snode.get_snode_grad_type(), snode.has_adjoint()

    snode = buffer.handle.snode
    places = (node for node in map(snode.parent.get_ch, range(snode.parent.get_num_ch())) if node.type == snode.type)
    return [catalogue().buffer(node) for node in places if kind(node) == kind(snode)]


def fields_in(structure: Buffer) -> list[Buffer]:
    return fields_below(structure.handle.ptr)


def sharing_exponent(buffer: Buffer) -> list[Buffer]:
    """The quantised fields in one word with `buffer`, and itself, if a write to one rounds the others."""
    word = buffer.handle.snode.parent
    is_shared = word.type.name == "bit_struct" and "shared_" in word.data_type().to_string()
    return fields_below(word) if is_shared else []


def name_field(field: Any, name: str) -> None:
    """Fields go by the first name that a user's kernel calls them."""
    if isinstance(field, ti.StructField):
        for key, member in field._items:
            name_field(member, f"{name}.{key}")
        return
    buffers = buffers_of(field)
    for component, buffer in enumerate(buffers):
        if not buffer.handle.named:
            buffer.name, buffer.handle.named = name + f"[{component}]" * (len(buffers) > 1), True
            if buffer.grad:
                buffer.grad.name = f"{name}.grad" + f"[{component}]" * (len(buffers) > 1)


def _find_gradient(snode: Any) -> Any:
    """Searches for the gradient of a view such as `get_scalar_field`, which has lost the link to it."""
    known = catalogue().known(snode)
    if not snode.has_adjoint() or (known and known.grad):
        return None
    for owner in gc.get_objects():
        if issubclass(type(owner), ti.Field) and getattr(owner, "grad", None) is not None and hasattr(owner, "vars"):
            for member, grad in zip(owner.vars, owner.grad.vars, strict=True):
                if member.ptr.get_underlying_ptr_address() == snode.get_expr().get_underlying_ptr_address():
                    return grad.ptr.snode()
    raise AdstackError(
        "The gradient of a field cannot be found.", fix="Keep a reference to the field that ti.field made."
    )


def shape_of(snode: Any) -> tuple[int, ...]:
    return tuple(snode.get_shape_along_axis(axis) for axis in range(snode.num_active_indices()))


def digits_of(snode: Any) -> tuple[Digit, ...]:
    """The digits of the byte address of a dense node's cells, or of a dense field's elements."""
    path = _path_to(snode)
    return _digits(path if snode.is_place() else [*path, snode], 1)


def _axes_of(snode: Any) -> tuple[int, ...]:
    return tuple(snode.get_physical_index_position()[: snode.num_active_indices()])


def _path_to(snode: Any) -> list[Any]:
    return [snode] if snode.parent.type.name == "root" else [*_path_to(snode.parent), snode]


def _nodes(snode: Any) -> list[Any]:
    return [snode, *(node for k in range(snode.get_num_ch()) for node in _nodes(snode.get_ch(k)))]


def _leaves(snode: Any) -> list[Any]:
    return [node for node in _nodes(snode) if node.is_place()]


def _digits(path: list[Any], element_size: int) -> tuple[Digit, ...]:
    """Each dense node on the way to the field splits some axes; its cells are row-major over them."""
    leaf = path[-1]
    shape = shape_of(leaf)
    axes = leaf.get_physical_index_position()[: len(shape)]
    above = [1] * len(shape)
    digits: list[Digit] = []
    for node in path[:-1]:
        reached = dict(zip(node.get_physical_index_position(), shape_of(node), strict=False))
        stride = node.cell_size_bytes // element_size
        for axis in reversed(range(len(shape))):
            extent = reached.get(axes[axis], 1) // above[axis]
            if extent > 1:
                modulus = extent if above[axis] > 1 else 0
                above[axis] *= extent
                digits.append(Digit(axis, shape[axis] // above[axis], modulus, stride))
                stride *= extent
    return tuple(digits)
