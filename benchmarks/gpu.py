"""Everything that a report from a GPU needs, within a time limit: the benchmarks, and then the tests that matter.

It writes one JSON file, with the machine, every result, and whether each target was met. Whatever the time limit cuts
short is listed as such. `--arch cpu` tries the script itself, on the Taichi back end.
"""

import argparse
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import run
import step
from suite import output, problems, rollouts
from suite.isolated import run_isolated

ROOT = Path(__file__).resolve().parents[1]

# The most telling come first.
TESTS = [
    *("cuda/test_gpu_sums", "cuda/test_gpu_stacks", "cuda/test_restoring", "language/test_rounding"),
    *("language/test_ties", "session/test_overwrites", "session/test_frozen", "language/test_sparse"),
    *("language/test_control_flow", "language/test_atomics", "language/test_reductions", "launch/test_logs"),
    *("language/test_linear_algebra", "language/test_constructs", "language/test_random"),
]

# The name, the results, the slower peer, the faster one, and the least that the one's time may be over the other's.
TARGETS = [
    ("A step is 3 times as fast as stock's", "steps", "stock", "ti_adstack", 3),
    ("A frozen step is 10 times as fast as stock's", "steps", "stock", "frozen", 10),
    ("An adjoint takes at most 1.25 times as long as by hand", "adjoints", "by_hand", "ti_adstack", 1 / 1.25),
]
STEPS_END, ADJOINTS_END = 0.3, 0.6  # shares of the time limit


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--json", type=Path, default=Path("gpu-results.json"), metavar="FILE", help="(%(default)s)")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit (%(default)s)")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="test files at once")
    parser.add_argument("--scale", type=int, default=1, help="of the steps; adjoints get ten times it, and 0 is tiny")
    parser.add_argument("--programs", nargs="+", choices=rollouts.NAMES, default=list(rollouts.NAMES))
    parser.add_argument("--workloads", nargs="+", choices=problems.ALL, default=list(problems.ALL))
    parser.add_argument("--tests", nargs="+", choices=TESTS, default=TESTS, metavar="NAME", help="such as " + TESTS[0])
    options = parser.parse_args()
    if options.minutes <= 0 or options.jobs < 1 or options.scale < 0:
        parser.error("--minutes and --jobs must be positive, and --scale cannot be negative")
    if not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


class Until(argparse.Namespace):
    """The options of another script, whose processes all end by a deadline."""

    @property
    def timeout(self):
        return max(self.deadline - time.monotonic(), 0)


def versions(arch):
    """In a process of its own. It fails where Taichi cannot start on `arch`."""
    import taichi as ti

    ti.init(arch=getattr(ti, arch), enable_fallback=False)
    yield {name: importlib.metadata.version(name) for name in ("taichi", "ti_adstack")}


def cards():
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.splitlines() if shutil.which(query[0]) else []


def run_tests(name, until):
    flags = ["-v", "--tb=short", "-k", "not llvm", "-m", "slow or not slow"]
    command = [sys.executable, "-u", "-m", "pytest", *flags, f"tests/{name}.py"]
    variables = {**os.environ, "TI_ADSTACK_TEST_ARCH": until.arch}
    try:
        done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, timeout=until.timeout)
        printed, status = done.stdout + done.stderr, {0: "ok", 1: "failed"}.get(done.returncode, "crashed")
    except subprocess.TimeoutExpired as stopped:
        printed, status = stopped.stdout or b"", "timeout"
    log = printed.decode(errors="replace")
    outcomes = re.findall(r"^tests/\S+?::(.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", log, re.MULTILINE)
    failures = [test for test, outcome in outcomes if outcome in ("FAILED", "ERROR")]
    print(f"{name}: {status}", file=sys.stderr)
    result = {"file": name, "status": status, **Counter(outcome.lower() for _, outcome in outcomes)}
    return result | ({"failures": failures, "log": log[-20_000:]} if failures or status == "crashed" else {})


def judge(results, scale, slower, faster, least):
    """`met` is None if a time is missing and none of the others falls short."""
    names = dict.fromkeys(result.get("program") or result["workload"] for result in results)
    times = {
        (result.get("program") or result["workload"], result["peer"]): result["seconds"]
        for result in results
        if result["status"] == "ok" and result["scale"] == scale and "seconds" in result
    }
    timed = [name for name in names if (name, slower) in times and (name, faster) in times]
    ratios = {name: times[name, slower] / times[name, faster] for name in timed}
    falls_short = any(ratio < least for ratio in ratios.values())
    return {"met": False if falls_short else len(timed) == len(names) or None, "speed_ups": ratios}


def judge_values(document):
    ours = [result for result in document["steps"] + document["adjoints"] if result["peer"] != "stock"]
    statuses = {result["status"] for result in ours + document["tests"]}
    has_failed = bool(statuses - {"ok", "timeout"}) or any(result.get("failures") for result in document["tests"])
    has_references = all(result["status"] == "ok" for result in document["steps"] if result["peer"] == "stock")
    return {"met": False if has_failed else (has_references and "timeout" not in statuses) or None}


def main():
    options, start = parse_arguments(), time.monotonic()
    os.environ["BENCHMARK_BACKEND"] = "taichi"

    def until(share, **flags):
        return Until(deadline=start + 60 * options.minutes * share, arch=options.arch, repeats=30, **flags)

    started = run_isolated("gpu:versions", {"arch": options.arch}, timeout=60)
    if started.pop("status") != "ok":
        sys.exit(f"Taichi cannot start on {options.arch}: {started['detail']}")
    scales = {"steps": options.scale, "adjoints": 10 * options.scale}
    steps = until(STEPS_END, scale=scales["steps"], threads=[0], peers=["stock", "ti_adstack", "frozen"])
    adjoints = until(ADJOINTS_END, scales=[scales["adjoints"]], peers=["ti_adstack"], peer_python=sys.executable)
    document = {
        "arch": options.arch,
        "machine": {**output.machine(), "gpus": cards(), **started},
        "steps": [result for program in options.programs for result in step.measure_program(program, steps)],
        "adjoints": [result for workload in options.workloads for result in run.measure_workload(workload, adjoints)],
    }
    with ThreadPoolExecutor(options.jobs) as pool:
        document["tests"] = list(pool.map(lambda name: run_tests(name, until(1)), options.tests))
    document["targets"] = targets = {"Every value is right": judge_values(document)} | {
        name: judge(document[kind], scales[kind], *comparison) for name, kind, *comparison in TARGETS
    }
    document["seconds"] = time.monotonic() - start
    options.json.write_text(json.dumps(document, indent=1) + "\n")
    for name, target in targets.items():
        verdict = {True: "yes", False: "NO", None: "not all was measured"}[target["met"]]
        speed_ups = ", ".join(f"{key} {output.figure(ratio)}x" for key, ratio in target.get("speed_ups", {}).items())
        print(f"{name}: {verdict}" + f" (speed-ups: {speed_ups})" * bool(speed_ups))
    print(f"Wrote {options.json}")
    return int(targets["Every value is right"]["met"] is False)


if __name__ == "__main__":
    sys.exit(main())
