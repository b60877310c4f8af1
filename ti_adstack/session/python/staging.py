"""Passes small numpy arrays that are new at each call through one buffer, so that the calls are one launch.

The Tape then sees a buffer that Python refills, and later rounds can repeat its commands.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from ti_adstack.compile.instance import Instance

_MOST_BYTES = 32 * 2**10
_MOST_ADDRESSES, _MOST_SHAPES = 3, 16  # of one argument


class Staging:
    """The buffers through which one instance's small numpy arguments pass."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._addresses: dict[int, set[int]] = defaultdict(set)  # by the position of the argument
        self._buffers: dict[int, dict[tuple, np.ndarray]] = defaultdict(dict)

    def staged(self, args: tuple) -> tuple[tuple, bool]:
        """The arguments to launch with, and whether one of them is staged for the first time."""
        positions = [k for k in self._instance.binder.array_positions if _is_small(args[k])]
        if not positions or self._instance.writes_other_arrays(args):
            return args, False
        staged, is_first = list(args), False
        for position in positions:
            array, addresses, buffers = args[position], self._addresses[position], self._buffers[position]
            if len(addresses) <= _MOST_ADDRESSES:
                addresses.add(array.ctypes.data)
                is_first |= len(addresses) > _MOST_ADDRESSES
            key = array.shape, array.dtype
            if len(addresses) > _MOST_ADDRESSES and (key in buffers or len(buffers) < _MOST_SHAPES):
                if key not in buffers:
                    buffers[key] = np.empty_like(array)
                buffers[key][...] = array
                staged[position] = buffers[key]
        return tuple(staged), is_first


def _is_small(value: Any) -> bool:
    return type(value) is np.ndarray and value.base is None and value.nbytes <= _MOST_BYTES and value.flags.c_contiguous
