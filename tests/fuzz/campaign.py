"""Checks many random programs, or one saved case. Exits with 1 if any fails."""

import argparse
import itertools
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This script sits inside its own package.

from fuzz import higher, runner
from fuzz.generator import numbered_program
from fuzz.settings import FORWARD, SETTINGS, select
from fuzz.shrink import shrink
from fuzz.worker import Worker


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100, help="programs to check, not counting discarded ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", choices=["all", "rotate", FORWARD, *SETTINGS], default="all")
    parser.add_argument("--higher", action="store_true", help="check tangents and Hessian-vector products instead")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="where failing cases go")
    parser.add_argument("--shrink", action="store_true")
    parser.add_argument("--shrink-seconds", type=float, default=30, help="for each failing case")
    parser.add_argument("--timeout", type=float, default=60, help="seconds until one check counts as a hang")
    parser.add_argument("--case", type=Path, help="check this file instead")
    arguments = parser.parse_args()
    if arguments.case and not arguments.case.is_file():
        parser.error(f"no such file: {arguments.case}")
    return arguments


class Campaign:
    def __init__(self, arguments, worker, scratch):
        self.arguments, self.worker = arguments, worker
        # A new name each time, since Taichi reads source through Python's line cache.
        self.paths = (scratch / f"program_{number}.py" for number in itertools.count())

    def check(self, source, setting_names):
        path = next(self.paths)
        path.write_text(source)
        outcomes = self.worker.check(path, setting_names)
        path.unlink()
        return outcomes

    def save(self, name, source, failure):
        def still_fails(candidate):
            nonlocal failure
            outcome = self.check(candidate, [failure.setting])[0]
            same = (outcome.status, outcome.kind) == (failure.status, failure.kind)
            failure = outcome if same else failure
            return same

        if self.arguments.shrink and failure.setting:
            source = shrink(source, still_fails, self.arguments.shrink_seconds)
        self.arguments.out.mkdir(parents=True, exist_ok=True)
        path = self.arguments.out / f"{name}.py"
        path.write_text(f"# {failure}\n" + re.sub(r"\A# failed.*\n", "", source))
        print(f"{path}: {failure}", flush=True)

    def run_case(self, path):
        source = path.read_text()
        outcomes = self.check(source, select(self.arguments.settings, 0))
        print(*outcomes, sep="\n")
        failures = [outcome for outcome in outcomes if outcome.status == "failed"]
        if failures and self.arguments.shrink:
            self.save(f"{path.stem}_shrunk", source, failures[0])
        return len(failures)

    def run_random(self):
        seed, count = self.arguments.seed, self.arguments.count
        tally, checked, failed, began = Counter(), 0, 0, time.monotonic()
        numbers = itertools.count()
        while checked < count:
            number = next(numbers)
            source = numbered_program(seed, number)
            outcomes = self.check(source, select(self.arguments.settings, checked))
            tally.update((outcome.status, outcome.setting, outcome.kind) for outcome in outcomes)
            failures = [outcome for outcome in outcomes if outcome.status == "failed"]
            if failures:
                failed += 1
                self.save(f"seed{seed}_{number}", source, failures[0])
            elif outcomes[-1].status == "discarded":
                continue
            checked += 1
            if checked % 50 == 0 or checked == count:
                pace = (time.monotonic() - began) / checked
                progress = f"{checked}/{count} programs, {failed} failed, {number + 1 - checked} discarded"
                print(f"{progress}, {pace:.3f} s each", flush=True)
        for key, times in sorted(tally.items()):
            print(f"{times:8}", *filter(None, key))
        return failed


def main():
    arguments = parse_arguments()
    check = higher.check if arguments.higher else runner.check
    with tempfile.TemporaryDirectory() as scratch, closing(Worker(arguments.timeout, check)) as worker:
        campaign = Campaign(arguments, worker, Path(scratch))
        failed = campaign.run_case(arguments.case) if arguments.case else campaign.run_random()
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
