"""Checks and shrinks programs of any mode, and reads and writes the files that they are saved in."""

import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from .modes import MODES
from .outcome import Outcome
from .shrink import shrink
from .worker import Worker


class Case(NamedTuple):
    mode: str
    setting: str
    source: str

    @staticmethod
    def numbered(mode, seed, number, setting=None):
        setting = setting or MODES[mode].setting_of(seed, number)
        return Case(mode, setting, MODES[mode].program(seed, number, setting))

    @staticmethod
    def read(path):
        found = re.fullmatch(r"# mode (\S+), setting (\S+)\n(?:#[^\n]*\n)*(.*)", path.read_text(), re.DOTALL)
        if not found or found[1] not in MODES:
            raise ValueError(f"{path} does not begin with `# mode NAME, setting NAME`")
        return Case(*found.groups())

    def write(self, path, remark):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# mode {self.mode}, setting {self.setting}\n# {remark}\n{self.source}")


class Checker:
    def __init__(self, scratch, timeout):
        # A new name each time, since Taichi reads source through Python's line cache.
        self._paths = (scratch / f"program_{number}.py" for number in itertools.count())
        self._workers = defaultdict(lambda: Worker(timeout))

    @property
    def cpu_seconds(self):
        return sum(worker.cpu_seconds for worker in self._workers.values())

    def check(self, case):
        mode, path = MODES[case.mode], next(self._paths)

        def call(function, *extra):
            worker = self._workers[case.mode, function, "gpu" in case.setting]  # A process knows one device.
            result = worker.call(function, path, case.setting, *extra, wear=1 / mode.lifetime)
            if isinstance(result, Outcome) and result.status == "failed":
                worker.close()  # It may have spoiled the fields that later programs share.
            return result

        path.write_text(case.source)
        if not mode.on_stock:
            return call(mode.check)
        if isinstance(expected := call(mode.on_stock), Outcome):
            return Outcome("discarded", f"stock Taichi fails ({expected.kind})", expected.detail)
        return call(mode.check, expected)

    def shrunk(self, case, failure, seconds):
        """A smaller case that fails in the same way, and how."""

        def still_fails(source):
            nonlocal failure
            outcome = self.check(case._replace(source=source))
            is_same = (outcome.status, outcome.kind) == (failure.status, failure.kind)
            failure = outcome if is_same else failure
            return is_same

        source = shrink(case.source, still_fails, seconds, MODES[case.mode].simplifies)
        return case._replace(source=source), failure

    def close(self):
        for worker in self._workers.values():
            worker.close()
