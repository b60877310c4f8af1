"""`report` and `Report`. Each renderer is imported on first use, since rich and jinja2 are slow to load."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from ti_adstack.errors import OptionError
from ti_adstack.launch.backward import AdjointStats
from ti_adstack.reporting import collect, facts, inspection
from ti_adstack.session.dispatch import dispatcher

# It rises only when a key goes away or changes its meaning.
_FORMAT_VERSION = 1


class Report:
    """What the gradients of some kernels take, and why. Print it, or let a notebook show it."""

    def __init__(
        self,
        kernels: list[facts.Kernel],
        tapes: list[facts.Tape],
        all_stats: Sequence[AdjointStats],
        others: Sequence[facts.OtherKernel] = (),
    ) -> None:
        self._kernels, self._tapes, self._all_stats, self._others = kernels, tapes, all_stats, others

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            "kernels": [dataclasses.asdict(kernel) for kernel in self._kernels],
            "other_kernels": [dataclasses.asdict(kernel) for kernel in self._others],
            "tapes": [dataclasses.asdict(tape) for tape in self._tapes],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def to_html(self) -> str:
        """One page that loads nothing else."""
        return self._html(is_document=True)

    def adjoint(self, name: str | None = None) -> str:
        """The generated adjoints of the kernels with this name, or of all, as Taichi source that quotes the user's."""
        from ti_adstack.reporting.adjoints import adjoint_text

        chosen = [stats for stats in self._all_stats if name in (None, stats.instance.name)]
        if name is not None and not chosen:
            names = ", ".join(dict.fromkeys(kernel.name for kernel in self._kernels)) or "none"
            raise OptionError(f"This report has no kernel named {name!r}. Its kernels are: {names}.")
        return "\n\n".join(map(adjoint_text, chosen))

    def __rich__(self) -> Any:
        from ti_adstack.reporting import terminal

        return terminal.renderable(self._kernels, self._others, self._tapes)

    def __repr__(self) -> str:
        from ti_adstack.reporting import terminal

        return terminal.plain_text(self.__rich__())

    def _repr_html_(self) -> str:
        return self._html(is_document=False)

    def _html(self, is_document: bool) -> str:
        from ti_adstack.reporting import page
        from ti_adstack.reporting.adjoints import adjoint_text

        adjoints = [adjoint_text(stats) for stats in self._all_stats]
        return page.render(self._kernels, self._others, self._tapes, adjoints, is_document)


def report(kernel: Any = None, /, *args: Any, **keywords: Any) -> Report:
    """Describe every kernel differentiated so far, and the latest Tapes.

    Given a kernel and its arguments, describe that launch instead, without running it or changing any field.
    """
    if kernel is not None or args or keywords:
        found = inspection.inspect_call(kernel, args, keywords)
        return Report([collect.describe_kernel(found)], [], [found.stats])
    logged = sorted(inspection.inspect_all(), key=lambda found: found.stats.instance.where)
    tapes = [collect.describe_tape(summary) for summary in dispatcher.metrics.tapes]
    others = collect.describe_others(dispatcher.metrics)
    return Report(collect.describe_program(logged), tapes, [found.stats for found in logged], others)
