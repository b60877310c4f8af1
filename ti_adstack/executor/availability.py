"""Whether this process can run machine code of our own. Where it cannot, Taichi and numpy do the work."""

import functools
import warnings

from ti_adstack.errors import AdstackWarning, calling_line, describe


@functools.cache
def has_machine_code() -> bool:
    """The first call tries it, and warns if it fails."""
    try:
        from ti_adstack.executor import jit, threads  # llvmlite is slow to load, and a GPU does without it

        jit.start()
        threads.pool()
    except (ImportError, OSError, RuntimeError) as error:
        _warn(error)
        return False
    return True


def _warn(error: Exception) -> None:
    cause, where = str(error).strip().partition("\n")[0], calling_line()
    reason = f"the LLVM back end cannot start ({type(error).__name__}: {cause}), so the Taichi back end takes over."
    fix = "Gradients stay right, and take longer. Reinstalling llvmlite and ti_adstack may cure it."
    file, line = where or ("ti_adstack", 0)
    warnings.warn_explicit(describe(reason, where, fix), AdstackWarning, file, line)
