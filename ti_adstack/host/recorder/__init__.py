"""Listens while Taichi's own front end builds a kernel, and writes down what it asks for.

Every call still reaches Taichi, so one run of the front end serves both compilers.
"""

from ti_adstack.host.patches import Patches
from ti_adstack.host.recorder.expressions import ExpressionListener
from ti_adstack.host.recorder.loops import LoopListener
from ti_adstack.host.recorder.memory import MemoryListener
from ti_adstack.host.recorder.names import NameListener
from ti_adstack.host.recorder.recorder import Recorder
from ti_adstack.host.recorder.statements import StatementListener

__all__ = ["Recorder", "listen"]


def listen(recorder: Recorder, patches: Patches) -> None:
    for listener in (ExpressionListener, MemoryListener, StatementListener, LoopListener, NameListener):
        listener(recorder, patches).attach()
