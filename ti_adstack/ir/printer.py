"""IR as text."""

from collections.abc import Iterable

from ti_adstack.ir.nodes import Const, Op, Param, Program, Region, Value
from ti_adstack.ir.ops import (
    Accumulate,
    Atomic,
    Cell,
    Check,
    Custom,
    Foreign,
    If,
    Jacobian,
    Load,
    Loop,
    MemoryOp,
    Parallel,
    Print,
    Svd,
)


def format_program(program: Program) -> str:
    printer = _Printer()
    printer.region(program.body, "  ")
    return "\n".join([f"kernel {program.name}:", *printer.lines]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        if isinstance(value, Const):
            return str(value.type.numpy.type(value.value))
        if isinstance(value, Param):
            return f"${value.name}"
        return self.names.setdefault(value, f"%{value.name or ''}{'.' if value.name else ''}{len(self.names)}")

    def join(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def region(self, region: Region, indent: str) -> None:
        for op in region.ops:
            results = ", ".join(f"{self.name(value)}: {value.type}" for value in op.results)
            self.lines.append(f"{indent}{results}{' = ' if results else ''}{self.heading(op)}")
            for position, inner in enumerate(op.regions):
                if position and (inner.ops or inner.yields):
                    self.lines.append(f"{indent}else:")
                self.region(inner, indent + "  ")
        if region.yields:
            self.lines.append(f"{indent}yield {self.join(region.yields)}")

    def heading(self, op: Op) -> str:
        match op:
            case Loop():
                trip, *carried = op.body.params
                text = f"loop {self.name(trip)} < {self.name(op.args[0])}{' reversed' * op.reverse}"
                pairs = ", ".join(f"{self.name(p)} = {self.name(a)}" for p, a in zip(carried, op.args[1:], strict=True))
                guard = f" while {self.name(carried[0])}" if op.guarded else ""
                return f"{text}{f' carry {pairs}' if pairs else ''}{guard}:"
            case Parallel():
                return f"parallel {self.join(op.body.params)} < {self.join(op.args)}{' active' * bool(op.buffer)}:"
            case If():
                return f"if {self.join(op.args)}:"
            case Custom() if op.regions:
                return f"custom {self.join(op.args)} adjoint {self.join(op.body.params)}:"
            case Jacobian():
                return f"jacobian {self.join(op.body.params)} = {self.join(op.args)}:"
            case MemoryOp():
                operand = f", {self.name(op.args[-1])}" if op.writes else ""
                return f"{op.name}{_qualifier(op)} {op.buffer.name}[{self.join(op.indices)}]{operand}"
            case Cell():
                return f"{op.action} {op.buffer.name} {self.join(op.args)}"
        return " ".join(filter(None, [op.operator or op.name, self.join(op.args), _attribute(op)]))


def _qualifier(op: MemoryOp) -> str:
    match op:
        case Load(detached=True):
            return " detached"
        case Accumulate(exclusive=True):
            return " exclusive"
        case Atomic():
            return f" {op.operation}"
    return ""


def _attribute(op: Op) -> str:
    match op:
        case Custom(rule):
            return repr(str(rule))
        case Svd(attribute) | Check(attribute) | Print(attribute) | Foreign(attribute):
            return repr(attribute)
    return ""
