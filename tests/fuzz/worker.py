"""Runs checks in a child process, so that a crash or a hang is survived and pinned on its case."""

import faulthandler
import multiprocessing

from .pool import Pool
from .runner import Outcome, check
from .settings import FORWARD

# Taichi never frees a compiled kernel.
CHECKS_PER_PROCESS = 500
# Each check with tangents makes fields for them, and a Taichi program has room for 1,024 nodes.
HIGHER_CHECKS_PER_PROCESS = 30
STARTUP_SECONDS = 120


def _serve(connection, check):
    pool = Pool()
    faulthandler.enable()
    connection.send("ready")
    while True:
        try:
            path, setting_names = connection.recv()
        except EOFError:
            return
        try:
            for outcome in check(pool, path, setting_names):
                connection.send(outcome)
        except Exception as error:
            connection.send(Outcome("failed", kind="tester error", detail=repr(error)))
        connection.send(None)


class Worker:
    def __init__(self, timeout, check=check):
        self._timeout, self._check = timeout, check
        self._process = self._connection = None
        self._checks = 0

    def check(self, path, setting_names):
        """The outcomes of `runner.check`. Stock Taichi miscompiles a few programs, and those are discarded."""
        outcomes = self._exchange(path, setting_names)
        has_failed = any(outcome.status == "failed" and outcome.setting not in ("", FORWARD) for outcome in outcomes)
        if has_failed and self._check is check:
            forward = self._exchange(path, [FORWARD])[0]
            if forward.status == "failed":
                return [Outcome("discarded", kind=f"stock Taichi fails ({forward.kind})", detail=forward.detail)]
        return outcomes

    def _exchange(self, path, setting_names):
        """Stops at the first crash or hang."""
        if self._checks >= (CHECKS_PER_PROCESS if self._check is check else HIGHER_CHECKS_PER_PROCESS):
            self.close()
        if self._process is None:
            self._start()
        self._checks += len(setting_names)
        self._connection.send((path, setting_names))
        outcomes = []
        try:
            while self._connection.poll(self._timeout):
                outcome = self._connection.recv()
                if outcome is None:
                    return outcomes
                outcomes.append(outcome)
            kind, detail = "hang", f"no answer in {self._timeout:g} s"
        except (EOFError, ConnectionError):
            self._process.join(self._timeout)
            kind, detail = "crash", f"exit code {self._process.exitcode}"
        self.close()
        return [*outcomes, Outcome("failed", setting_names[min(len(outcomes), len(setting_names) - 1)], kind, detail)]

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process, self._checks = None, 0

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_end, self._check), daemon=True)
        self._process.start()
        child_end.close()
        if not self._connection.poll(STARTUP_SECONDS):
            raise TimeoutError("the worker did not start")
        self._connection.recv()
