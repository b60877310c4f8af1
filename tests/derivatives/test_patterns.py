"""The loops that assemble a Hessian, on random blocks and between guard pages."""

import numpy as np
import pytest
from guard_pages import guarded

from ti_adstack.derivatives.sparse import patterns


@pytest.mark.parametrize("at_end", [False, True])
def test_random_blocks_with_constants_and_repeated_elements(monkeypatch, at_end):
    call = patterns._call

    def call_guarded(name, *args):
        copies = [guarded(arg, at_end) if isinstance(arg, np.ndarray) else arg for arg in args]
        result = call(name, *copies)
        for arg, copy in zip(args, copies, strict=True):
            if isinstance(arg, np.ndarray):
                arg[...] = copy
        return result

    monkeypatch.setattr(patterns, "_call", call_guarded)
    random = np.random.default_rng(0)
    for dtype in [np.float32, np.float64] * 50:
        size, runs, width = map(int, random.integers(1, (30, 20, 6)))
        indices = random.integers(-1, size, (runs, width))
        rows, columns = np.nonzero(np.triu(random.random((width, width)) < 0.7))
        positions, values = (
            random.permutation(width**2)[: len(rows)],
            random.normal(size=(runs, width**2)).astype(dtype),
        )
        blocks, want = np.zeros((runs, width, width)), np.zeros((size + 1, size + 1))  # the last is for constants
        blocks[:, rows, columns] = blocks[:, columns, rows] = values[:, positions]
        np.add.at(want, (indices[:, :, None], indices[:, None, :]), blocks)
        got = patterns.SparsityPattern(indices, (rows, columns, positions), size, False).filled(values)
        assert got.has_canonical_format
        np.testing.assert_allclose(got.toarray(), want[:-1, :-1], atol=1e-12)
