"""What has lately been launched, and written from Python."""

from collections import deque
from typing import Any

from ti_adstack.compile.instance import Instance
from ti_adstack.host.arrays import Array
from ti_adstack.host.stores import HostStore
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch.launch import Launch


class Events(deque[tuple[Any, Any]]):
    """The latest launches, each with the ids of its arguments, and the latest writes from Python, by key.

    They are searched in a copy, since another thread may launch meanwhile.
    """

    def __init__(self) -> None:
        super().__init__(maxlen=256)

    def still_overwritten(self, launch: Launch, args: tuple, buffer: Buffer) -> bool | None:
        """Whether nothing has written to `buffer` since the kernel last ran. Users do put values back by hand."""
        array = launch.arrays.get(buffer)
        # An array in an argument pack leaves no id, and a tensor may be one of several aliases.
        is_own_argument = array and not array.is_external and any(array.owner is arg for arg in args)
        for source, ids in list(self)[::-1]:
            if source is launch.instance and (not is_own_argument or _was_passed(array, ids)):
                return True
            if source == (array.key if array else buffer):
                return False
            if isinstance(source, Instance) and (_was_passed(array, ids) if array else source.may_write(buffer)):
                return None if array else False
        return None if launch.instance.has_run and (not is_own_argument or len(self) == self.maxlen) else False

    def may_have_written(self, store: HostStore, since: object) -> bool:
        """Whether anything may have written to the store after the event whose source is `since`."""
        array, buffer = store.array, store.buffer
        for source, ids in list(self)[::-1]:
            if source is since:
                return False
            if source == (array.key if array else buffer):
                return True
            if isinstance(source, Instance) and (_was_passed(array, ids) if array else source.may_write(buffer)):
                return True
        return True

    def leave_cells_alone(self, since: object) -> bool:
        """Whether no sparse cell can have been activated or freed after the event whose source is `since`."""
        for source, _ in list(self)[::-1]:
            if not (isinstance(source, int) or (isinstance(source, Buffer) and not source.container)):
                return source is since
        return False


def _was_passed(array: Array | None, ids: Any) -> bool:
    return array is not None and id(array.owner) in (ids or ())
