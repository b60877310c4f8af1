"""The generated adjoint as Taichi source, whichever back end runs it."""

from ti_adstack.backends.taichi.expressions import Code
from ti_adstack.backends.taichi.signature import Signature
from ti_adstack.backends.taichi.stacks import StackLayout
from ti_adstack.backends.taichi.tasks import KernelWriter
from ti_adstack.ir.nodes import Buffer
from ti_adstack.launch.backward import AdjointStats


class _NamesOnly(Signature):
    """The fields themselves may have gone with `ti.reset`."""

    def field(self, buffer: Buffer) -> Code:
        return self._global(buffer, buffer.name, None)


def adjoint_text(stats: AdjointStats) -> str:
    instance = stats.instance
    if stats.sizing is None:
        served = "uses Taichi's own adjoint" if stats.case.model.activity.ops else "has no gradient to compute"
        return f"# `{instance.name}` {served}, so nothing was generated.\n"
    variant = stats.sizing.run.variant
    writer = KernelWriter(
        variant.program, StackLayout(variant.program, instance.device), instance.options.deterministic
    )
    writer.signature = _NamesOnly(writer.signature.names)
    heading = f"# The adjoint of `{instance.name}`.\n"
    if variant.runnable.backend == "llvm":
        heading += "# For reading only: the LLVM back end vectorises this program, and shares out its iterations.\n"
    return heading + str(writer.write())
