"""Fields of our own, which carry a part of a gradient from one kernel to another."""

import weakref

import taichi as ti

from ti_adstack.host import fields, state
from ti_adstack.ir.nodes import Buffer
from ti_adstack.passes.spectral.factors import StoredFactors

_stored: weakref.WeakKeyDictionary[fields.Catalogue, StoredFactors] = weakref.WeakKeyDictionary()


def stored_factors() -> StoredFactors:
    """The stored factors of the current Taichi program."""
    return _stored.setdefault(fields.catalogue(), StoredFactors(_field_like))


def _field_like(model: Buffer) -> Buffer:
    """An ordinary field, so that whatever clears all gradients clears this one too."""
    builder = fields.new_builder()
    field, shape = ti.field(state.taichi_type(model.type), needs_grad=True), fields.shape_of(model.handle.snode)
    builder.dense(ti.axes(*range(len(shape))), shape).place(field, field.grad)
    fields.finalize(builder)
    [buffer] = fields.buffers_of(field)
    buffer.name, buffer.is_hidden = f"{model.name}.split", True
    return buffer
