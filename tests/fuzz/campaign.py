"""Checks many random programs, or saved cases. Exits with 1 if any fails. docs/testing.md describes the modes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This script sits inside its own package.

from fuzz.checker import Case, Checker
from fuzz.modes import MODES

STATUSES = ("passed", "refused", "failed", "discarded")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES), help="a mix of all by default")
    parser.add_argument("--count", type=int, default=100, help="programs to check, not counting discarded ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--setting", help="for every program; by default they take their mode's settings in turn")
    parser.add_argument("--log", type=Path, help="a line of JSON is added for each program; a rerun goes on from it")
    parser.add_argument("--out", type=Path, default=Path("fuzz-failures"), help="where failing cases go")
    parser.add_argument("--shrink", type=float, default=0, metavar="SECONDS", help="for each failing case")
    parser.add_argument("--timeout", type=float, default=120, help="seconds until one check counts as a hang")
    parser.add_argument("--case", type=Path, nargs="+", help="check these files instead")
    arguments = parser.parse_args()
    try:
        arguments.case = {path.stem: Case.read(path) for path in arguments.case or ()}
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for mode in {case.mode for case in arguments.case.values()} or arguments.mode:
        if arguments.setting and not MODES[mode].knows(arguments.setting):
            parser.error(f"mode {mode} has no setting {arguments.setting}")
    return arguments


def mixed(modes):
    """Endless (mode, number) pairs, in which each mode has its share."""
    drawn = Counter()
    while True:
        mode = min(modes, key=lambda name: drawn[name] / MODES[name].share)
        yield mode, drawn[mode]
        drawn[mode] += 1


def save(checker, arguments, name, case, failure):
    case, failure = checker.shrunk(case, failure, arguments.shrink)
    case.write(path := arguments.out / f"{name}.py", failure)
    print(f"{path}: {case.setting}: {failure}", flush=True)


def run_cases(checker, arguments):
    statuses = []
    for name, case in arguments.case.items():
        case = case._replace(setting=arguments.setting or case.setting)
        outcome = checker.check(case)
        print(f"{name}: {outcome}", flush=True)
        statuses.append(outcome.status)
        if outcome.status == "failed" and arguments.shrink:
            save(checker, arguments, f"{name}_shrunk", case, outcome)
    return "failed" in statuses


def run_random(checker, arguments):
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
    seed, checked, has_failed = arguments.seed, 0, False
    with open(arguments.log or os.devnull, "a+") as log:
        log.seek(0)
        rows = [json.loads(line) for line in log]
        done = {(row["commit"], row["mode"], row["seed"], row["number"], row["setting"]): row for row in rows}
        for mode, number in mixed(arguments.mode):
            if checked >= arguments.count:
                break
            setting = arguments.setting or MODES[mode].setting_of(seed, number)
            identity = {"commit": commit, "mode": mode, "seed": seed, "number": number, "setting": setting}
            if not (row := done.get(tuple(identity.values()))):
                case, began = Case.numbered(mode, seed, number, setting), checker.cpu_seconds
                outcome = checker.check(case)
                rows.append(row := {**identity, **vars(outcome), "seconds": round(checker.cpu_seconds - began, 3)})
                print(json.dumps(row), file=log, flush=True)
                if outcome.status == "failed":
                    save(checker, arguments, f"{mode}_{seed}_{number}", case, outcome)
            checked += row["status"] != "discarded"
            has_failed |= row["status"] == "failed"
    print(*summary(rows), sep="\n")
    return has_failed


def summary(rows):
    by_commit = defaultdict(list)
    for row in rows:
        by_commit[row["commit"]].append(row)
    for commit, own in by_commit.items():
        yield f"\n{commit:16}" + "".join(f"{title:>11}" for title in (*STATUSES, "CPU s each"))
        for mode in (*MODES, "all"):
            if part := [row for row in own if mode in ("all", row["mode"])]:
                tally = Counter(row["status"] for row in part)
                each = sum(row["seconds"] for row in part) / max(1, len(part) - tally["discarded"])
                yield f"{mode:16}" + "".join(f"{tally[status]:11}" for status in STATUSES) + f"{each:11.2f}"
        reasons = Counter(f"{row['status']}: {row['kind']}" for row in own if row["kind"])
        yield from (f"{times:8} {reason}" for reason, times in sorted(reasons.items()))


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch, closing(Checker(Path(scratch), arguments.timeout)) as checker:
        os.environ.setdefault("TI_ADSTACK_CACHE", f"{scratch}/cache")  # Programs that run once would flush the user's.
        return int((run_cases if arguments.case else run_random)(checker, arguments))


if __name__ == "__main__":
    sys.exit(main())
