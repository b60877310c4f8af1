"""Runs checks in a child process, so that a crash or a hang is survived and pinned on its case."""

import faulthandler
import multiprocessing
import time
import traceback

from .outcome import Outcome

STARTUP_SECONDS = 600


def _serve(connection):
    faulthandler.enable()
    connection.send("ready")
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            detail = " ".join(str(error).split())[-400:]
            result = Outcome("failed", type(error).__name__, f"{detail} ({place.filename}:{place.lineno})")
        connection.send((result, time.process_time()))


class Worker:
    def __init__(self, timeout):
        self._timeout = timeout
        self._process = self._connection = None
        self._wear = self._earlier_seconds = self.cpu_seconds = 0

    def call(self, function, *arguments, wear=0):
        """Its result, or the `Outcome` of an exception, a crash or a hang.

        Taichi never frees a kernel or a field, so a process is replaced once the `wear` of its calls adds up to 1.
        """
        if self._wear >= 1:
            self.close()
        if self._process is None:
            self._start()
        self._wear += wear
        self._connection.send((function, arguments))
        try:
            if self._connection.poll(self._timeout):
                result, seconds = self._connection.recv()
                self.cpu_seconds = self._earlier_seconds + seconds
                return result
            failure = Outcome("failed", "hang", f"no answer in {self._timeout:g} s")
        except (EOFError, ConnectionError):
            self._process.join(self._timeout)
            failure = Outcome("failed", "crash", f"exit code {self._process.exitcode}")
        self.close()
        return failure

    def close(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
        self._process, self._wear, self._earlier_seconds = None, 0, self.cpu_seconds

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_end,), daemon=True)
        self._process.start()
        child_end.close()
        if not self._connection.poll(STARTUP_SECONDS):
            raise TimeoutError("the worker did not start")
        self._connection.recv()
