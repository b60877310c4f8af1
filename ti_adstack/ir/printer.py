"""IR as text."""

from collections.abc import Iterable

from ti_adstack.ir.nodes import Const, Op, Param, Program, Region, Value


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
        match op.kind:
            case "loop":
                trip, *carried = op.body.params
                text = f"loop {self.name(trip)} < {self.name(op.args[0])}{' reversed' * op.attr.reverse}"
                pairs = ", ".join(f"{self.name(p)} = {self.name(a)}" for p, a in zip(carried, op.args[1:], strict=True))
                guard = f" while {self.name(carried[0])}" if op.attr.guarded else ""
                return f"{text}{f' carry {pairs}' if pairs else ''}{guard}:"
            case "parallel":
                return f"parallel {self.join(op.body.params)} < {self.join(op.args)}{' active' * bool(op.buffer)}:"
            case "if":
                return f"if {self.join(op.args)}:"
            case "custom" if op.regions:
                return f"custom {self.join(op.args)} adjoint {self.join(op.body.params)}:"
            case "load" | "store" | "accumulate" | "atomic":
                label = {"load": " detached", "accumulate": " exclusive"}.get(op.kind, f" {op.attr}") if op.attr else ""
                operand = f", {self.name(op.args[-1])}" if op.writes else ""
                return f"{op.kind}{label} {op.buffer.name}[{self.join(op.indices)}]{operand}"
            case "cell":
                return f"{op.attr.action} {op.buffer.name} {self.join(op.args)}"
        return " ".join(filter(None, [op.kind, self.join(op.args), "" if op.attr is None else repr(op.attr)]))
