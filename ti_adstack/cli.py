"""The `ti-adstack` command: runs an unchanged script with our adjoints, and reports on them."""

import argparse
import builtins
import dataclasses
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console

import ti_adstack
from ti_adstack import options
from ti_adstack.errors import OptionError
from ti_adstack.reporting.report import Report
from ti_adstack.reporting.wording import printable

OVER_THE_LIMIT = 3  # 1 is a script's uncaught exception, and 2 a wrong command line

# By flag: what the file holds, and how to make it.
_OUTPUTS: dict[str, tuple[str, Callable[[Report], str]]] = {
    "json": ("the report as JSON", Report.to_json),
    "html": ("the report as one self-contained page", Report.to_html),
    "adjoint": ("the generated adjoints, as Taichi source that quotes yours", Report.adjoint),
}


def main(argv: Sequence[str] | None = None) -> Any:
    """Returns what to pass to `sys.exit`."""
    given = _parser().parse_args(argv)
    command = given.script[given.script[0] == "--" :]
    source = _read_script(command[0], given.refuse)
    outputs = _outputs(given, Path(command[0])) if given.reports else {}
    names = (field.name for field in dataclasses.fields(options.Options))
    ti_adstack.install(**{name: getattr(given, name) for name in names if hasattr(given, name)})
    if not given.reports:
        return _run_as_main(command, source)
    stdout = sys.stdout  # the script may replace it
    try:
        status = _run_as_main(command, source)
    finally:
        report = ti_adstack.report()
        has_written = [_write(path, _OUTPUTS[flag][1](report)) for flag, path in outputs.items()]
        _show(report, stdout)
    fits = given.max_stack_bytes is None or _stacks_fit(report, given.max_stack_bytes)
    if status not in (None, 0):
        return status
    return OVER_THE_LIMIT if not fits else 0 if all(has_written) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ti-adstack", description=ti_adstack.__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, metavar="{run,report}")
    _add_command(commands, "run", "run a script as `python` would, with ti_adstack installed")
    report = _add_command(commands, "report", "run a script, then report on every kernel that it differentiated")
    for flag, (contents, _) in _OUTPUTS.items():
        report.add_argument(f"--{flag}", metavar="FILE", type=Path, help=f"also write {contents}")
    report.add_argument(
        "--max-stack-bytes",
        metavar="SIZE",
        type=lambda text: 0 if text == "0" else _size(text),
        help=f"exit with status {OVER_THE_LIMIT} if a kernel's stacks take more, such as 16MB or 0",
    )
    return parser


def _add_command(commands: Any, name: str, purpose: str) -> argparse.ArgumentParser:
    command = commands.add_parser(
        name, help=purpose, description=purpose, usage="%(prog)s [options] script.py [args ...]", allow_abbrev=False
    )
    command.set_defaults(reports=name == "report", refuse=command.error)
    command.add_argument("script", nargs=argparse.PARSER, help="the script, and then its own arguments")
    add = command.add_argument_group("options of ti_adstack.install", argument_default=argparse.SUPPRESS).add_argument
    add("--strategy", choices=options.STRATEGIES, help="how inner loops are differentiated")
    add("--backend", choices=options.BACKENDS, help="what compiles the kernels and their adjoints")
    add("--forward", choices=options.FORWARDS, help="which forward passes ti_adstack compiles")
    add("--memory-budget", metavar="SIZE", type=_size, help="the most for stacks and saved values, such as 512MB")
    add("--deterministic", action="store_true", help="give the same bits on every run and for every thread count")
    add("--check-finite", action="store_true", help="name the line where a backward pass first makes a NaN or infinity")
    add("--check-races", action="store_true", help="find data races through indices that depend on data")
    return command


def _size(text: str) -> int:
    try:
        return options.parse_size(text)
    except OptionError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size. {error.fix}") from None


def _read_script(script: str, refuse: Callable[[str], Any]) -> bytes:
    try:
        return Path(script).read_bytes()
    except OSError as error:
        return refuse(f"cannot read the script {script!r}: {error.strerror}")


def _outputs(given: argparse.Namespace, script: Path) -> dict[str, Path]:
    """Absolute, since the script may change directory, and tried now, since it may run for hours."""
    outputs = {flag: path.absolute() for flag in _OUTPUTS if (path := getattr(given, flag))}
    taken = {script.resolve(): "the script"}
    for flag, path in outputs.items():
        if path.resolve() in taken:
            given.refuse(f"--{flag} {str(path)!r} would overwrite {taken[path.resolve()]}")
        taken[path.resolve()] = f"the file of --{flag}"
        try:
            existed = os.path.lexists(path)
            path.open("a").close()
            if not existed:
                path.unlink()
        except OSError as error:
            given.refuse(f"cannot write --{flag} {str(path)!r}: {error.strerror}")
    return outputs


def _run_as_main(command: list[str], source: bytes) -> Any:
    """The script's exit status. `runpy` would take `__main__` away before atexit, and tie `__file__` to `argv[0]`."""
    path, module = os.path.abspath(command[0]), types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = module, command
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit as exit:
        return exit.code
    except Exception as error:
        assert error.__traceback__
        error.__traceback__ = error.__traceback__.tb_next  # this frame is none of the user's
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _show(report: Report, stdout: TextIO) -> None:
    if stdout.isatty():
        Console(file=stdout).print(report)
    else:
        # A pipe may have an encoding that cannot hold the user's source.
        print(str(report).encode(stdout.encoding, "backslashreplace").decode(stdout.encoding), file=stdout, flush=True)


def _write(path: Path, text: str) -> bool:
    """One file that fails must not cost the others, or the script's status."""
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        _complain(f"cannot write {str(path)!r}: {error.strerror}")
        return False
    return True


def _stacks_fit(report: Report, limit: int) -> bool:
    over = [kernel for kernel in report.to_dict()["kernels"] if kernel["stack_bytes"] > limit]
    for kernel in over:
        _complain(
            f"the stacks of `{kernel['name']}` ({kernel['file']}:{kernel['line']}) take {kernel['stack_bytes']:,} "
            f"bytes, and --max-stack-bytes is {limit:,}."
        )
    return not over


def _complain(message: str) -> None:
    print(f"ti-adstack: {printable(message)}", file=sys.stderr)
