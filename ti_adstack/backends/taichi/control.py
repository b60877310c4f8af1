"""Branches and serial loops. What a region yields is assigned to variables that are declared before it."""

import re
from collections.abc import Sequence

from ti_adstack.backends.taichi.expressions import Code, infix, literal, negation
from ti_adstack.backends.taichi.statements import StatementWriter
from ti_adstack.ir.nodes import Region
from ti_adstack.ir.operators import Operator
from ti_adstack.ir.ops import If, Loop


class ControlWriter(StatementWriter):
    in_loop = False

    def write_if(self, op: If) -> None:
        condition, (then, otherwise) = self[op.args[0]], op.regions
        results = [self.declare(value.name or "v", literal(value.type, 0)) for value in op.results]
        self.values.update(zip(op.results, results, strict=True))
        if not then.ops and not results:
            condition, then, otherwise = negation(condition), otherwise, then
        with self.out.block(f"if {condition}"):
            self.assign(results, self.region(then))
        if otherwise.ops or results:
            self.out.where = None
            with self.out.block("else"):
                self.assign(results, self.region(otherwise))

    def write_loop(self, op: Loop) -> None:
        (trip, *params), (trips, *inits) = op.body.params, self.codes(op.args)
        carried = [
            self.declare(param.name or result.name or "carried", init)
            for param, result, init in zip(params, op.results, inits, strict=True)
        ]
        self.values.update(zip([*params, *op.results], carried * 2, strict=True))
        if not self.in_loop:
            self.out.add("ti.loop_config(serialize=True)")
        counter = self.values[trip] = self.fresh("step" if op.reverse else trip.name or "trip")
        with self.out.block(f"for {counter} in range({trips})"):
            if op.guarded:
                with self.out.block(f"if {negation(carried[0])}"):
                    self.out.add("break")
            if op.reverse:
                self.define(trip, infix(Operator.SUB, infix(Operator.SUB, trips, Code("1")), counter))
            self.assign(carried, self.loop_body(op.body))

    def loop_body(self, body: Region) -> list[Code]:
        outer, self.in_loop = self.in_loop, True
        yields = self.region(body)
        self.in_loop = outer
        return yields

    def assign(self, variables: Sequence[Code], values: Sequence[Code]) -> None:
        """All at once: a variable keeps its old value until the last that reads it has been computed."""
        last_reader = {name: k for k, value in enumerate(values) for name in re.findall(r"\w+", value.text)}
        postponed = []
        for k, (variable, value) in enumerate(zip(variables, values, strict=True)):
            if value == variable:
                continue
            if last_reader.get(variable.text, k) > k:
                postponed.append(f"{variable} = {self.declare(f'next_{variable}', value)}")
            else:
                self.out.add(f"{variable} = {value}")
        for statement in postponed:
            self.out.add(statement)
