"""Checks programs with Python between their launches, and exits with 1 if any breaks the promise.

Our gradient must agree with the oracle's, with no error. Where stock's agrees too, there must be no warning either.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import taichi as ti

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # This script sits inside its own package.

import ti_adstack
from fuzz.between.machines import OnTaichi, Oracle
from fuzz.between.programs import numbered_program


def start():
    ti.init(arch=ti.cpu, default_fp=ti.f64, offline_cache=False, cpu_max_num_threads=1)
    return OnTaichi()


def on_stock(programs):
    """In a process of its own, since stock may crash."""
    command = [sys.executable, __file__, "--serve"]
    output = subprocess.run(command, input=json.dumps(programs), stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def unless_refused(machine, program):
    with contextlib.suppress(RuntimeError):  # as a kernel that sums into a local is
        return machine.gradients(program)


def agree(gradients, expected):
    return gradients is not None and np.allclose(gradients, expected, rtol=1e-8, atol=1e-10)


def check(programs, **options):
    """What is wrong with each program that fails, and on how many stock is right."""
    stock, failures, stock_is_right = on_stock(programs), {}, 0
    ti_adstack.install(**options)
    try:
        machine = start()
        for program, stocks in zip(programs, stock, strict=True):
            expected = Oracle.gradients(program)
            stock_is_right += (is_easy := agree(stocks, expected))
            with warnings.catch_warnings():
                warnings.simplefilter("error" if is_easy else "ignore", ti_adstack.AdstackWarning)
                try:
                    if not agree(ours := machine.gradients(program), expected):
                        failures[program] = f"{np.array(ours)} is not {np.array(expected)}"
                except (ti_adstack.AdstackError, ti_adstack.AdstackWarning) as error:
                    failures[program] = str(error)
    finally:
        ti_adstack.uninstall()
        ti.reset()
    return failures, stock_is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--memory-budget", type=int, help="about 2000 makes the Tapes take checkpoints")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        machine = start()
        return print(json.dumps([unless_refused(machine, program) for program in json.load(sys.stdin)]))
    programs = [numbered_program(given.seed, number) for number in range(given.count)]
    failures, stock_is_right = check(programs, backend=given.backend, memory_budget=given.memory_budget)
    for program, failure in failures.items():
        print(f"{program}\n-> {failure}\n")
    print(f"{len(failures)} of {given.count} programs failed. Stock is right on {stock_is_right}.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
