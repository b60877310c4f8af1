"""The exact sets behind snapshots, against a mask."""

import numpy as np
import pytest

from ti_adstack.host.stores import slices
from ti_adstack.memory.covers import Cover
from ti_adstack.passes.analysis import boxes


@pytest.mark.parametrize("shape", [(), (300,), (1, 90), (40, 33), (7, 9, 8)])
def test_a_cover_holds_exactly_what_was_added(shape):
    rng, mask, whole = np.random.default_rng(0), np.zeros(shape, bool), tuple((0, extent) for extent in shape)
    cover = Cover(whole)
    for _ in range(400):
        starts = rng.integers(0, shape).tolist() if shape else []
        box = tuple(
            (start, min(start + int(rng.integers(1, 4)), end)) for start, end in zip(starts, shape, strict=True)
        )
        assert cover.holds(box) == mask[slices(box)].all()
        cover.add(box)
        mask[slices(box)] = True
        counts = mask.astype(int).reshape(shape)
        for piece in cover.missing(whole):
            counts[slices(piece)] += 1
        assert (counts == 1).all()


def test_the_work_for_an_element_does_not_grow_with_the_set(monkeypatch):
    cover = Cover(((0, 1000), (0, 1000)))
    for i, j in np.random.default_rng(0).integers(0, 1000, (3000, 2)).tolist():
        cover.add(((i, i + 1), (j, j + 1)))
    compared, overlap = [], boxes.overlap
    monkeypatch.setattr(boxes, "overlap", lambda a, b: compared.append(a) or overlap(a, b))
    cover.missing(((500, 501), (500, 501)))
    assert len(compared) < 50
