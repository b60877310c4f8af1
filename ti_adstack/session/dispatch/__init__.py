"""Decides, at each of Taichi's hooks, whether and how we take part.

There is one dispatcher. Its state is in `Session`, and each module here adds the methods for one kind of hook.
"""

from ti_adstack.session.dispatch.elements import ElementHooks
from ti_adstack.session.dispatch.freezing import FreezeHooks


class Dispatcher(FreezeHooks, ElementHooks):
    """The `host.hooks.Listener`."""


dispatcher = Dispatcher()
