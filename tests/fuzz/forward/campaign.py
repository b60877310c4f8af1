"""Compares the results of many random programs, or of one saved case, with stock's. Exits with 1 if any differ."""

import argparse
import itertools
import multiprocessing
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # This script sits inside its own package.

from fuzz.forward.comparison import BACKENDS, CONFIGS, StockFailsError, difference, run_on_stock, uses_fast_math
from fuzz.forward.programs import numbered_program
from fuzz.shrink import shrink


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=50, help="programs for each configuration")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", choices=CONFIGS, action="append", help="all of them by default")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="where failing cases go")
    parser.add_argument("--shrink-seconds", type=float, default=0, help="for each failing case")
    parser.add_argument("--case", type=Path, help="check this file instead")
    return parser.parse_args()


class Checker:
    """Works in a child process, since stock Taichi aborts on some programs."""

    def __init__(self, scratch):
        # A new name each time, since Taichi reads source through Python's line cache.
        self.paths = (scratch / f"program_{number}.py" for number in itertools.count())
        self.child = None

    def call(self, function, *arguments):
        self.child = self.child or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.child.submit(function, *arguments).result()
        except BrokenProcessPool:
            self.child = None
            raise

    def failure(self, source, config, backends=BACKENDS):
        """The back end that differs from stock and how, if one does."""
        path = next(self.paths)
        path.write_text(source)
        try:
            expected = self.call(run_on_stock, path, config)
        except BrokenProcessPool:
            raise StockFailsError("it crashes") from None
        for backend in backends:
            try:
                found = self.call(difference, path, config, backend, expected)
            except Exception as error:
                found = f"{backend}: {error!r}"
            if found:
                return backend, found
        return None

    def shrunk(self, source, config, backend, seconds):
        def still_fails(candidate):
            # Only whole lines may go: a simpler expression could lose what keeps it defined.
            try:
                return set(candidate.splitlines()) <= set(source.splitlines()) and self.failure(
                    candidate, config, [backend]
                )
            except StockFailsError:
                return False

        return shrink(source, still_fails, seconds)


def cases(arguments):
    for config in arguments.config or CONFIGS:
        if arguments.case:
            yield config, f"{arguments.case.stem}_again", arguments.case.read_text()
            continue
        for number in range(arguments.count):
            source = numbered_program(f"{arguments.seed}/{config}", number, uses_fast_math(config))
            yield config, f"{config}_seed{arguments.seed}_{number}", source


def main():
    arguments, tally = parse_arguments(), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        checker = Checker(Path(scratch))
        for config, name, source in cases(arguments):
            try:
                failure = checker.failure(source, config)
            except StockFailsError as error:
                tally[f"discarded, since stock fails: {str(error)[:100]}"] += 1
                continue
            tally["failed" if failure else "passed"] += 1
            if failure:
                source = checker.shrunk(source, config, failure[0], arguments.shrink_seconds)
                _, found = checker.failure(source, config) or failure
                arguments.out.mkdir(parents=True, exist_ok=True)
                (path := arguments.out / f"{name}.py").write_text(f"# {found}\n{source}")
                print(f"{path}: {found}", flush=True)
    for outcome, times in tally.most_common():
        print(f"{times:8} {outcome}")
    return int(tally["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
