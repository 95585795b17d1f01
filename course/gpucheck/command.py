"""Check the course's CUDA or ROCm code on this machine's GPUs, and write the figures to one file."""

import argparse
import os
import signal
import sys
import tempfile
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from course.gpucheck import report
from course.gpucheck.checks import CHECKS, chosen
from course.gpucheck.model import Check, Machine, Result
from course.gpucheck.processes import Runner
from course.workloads.runs import between

CHECK_SHARE = 1 / 4  # of the time limit, so that one check that hangs leaves time for the others

# They would make a workload compute on the CPU, or wait for ranks that do not exist.
_UNWANTED = (
    "COURSE_PLACEHOLDER_GPUS",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_NUM_NODES",
    "SLURM_RESTART_COUNT",
)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m course.gpucheck", description=__doc__)
    names = [check.name for check in CHECKS]
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"), help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="run the same checks on the CPU, at a tiny size")
    parser.add_argument("--only", nargs="+", choices=names, default=[], metavar="CHECK", help=", ".join(names))
    parser.add_argument("--minutes", type=between(0.01, 600), default=7.5, help="the time limit; default: %(default)s")
    return parser.parse_args(argv)


def set_environment(gpu: bool) -> None:
    for name in _UNWANTED:
        os.environ.pop(name, None)
    os.environ |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false", "USE_TF": "0"}
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if sys.platform == "linux":  # all ranks are on this node, which may have no other network
        os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    if not gpu:
        os.environ |= {"COURSE_PLACEHOLDER_GPUS": "1", "CUDA_VISIBLE_DEVICES": ""}
        os.environ |= {"SLURM_CPUS_PER_TASK": "1", "OMP_NUM_THREADS": "1"}  # more threads slow a tiny model down


def run_checks(checks: list[Check], machine: Machine, seconds: float) -> Iterator[tuple[str, Result]]:
    deadline, runner, passed = time.monotonic() + seconds, Runner(), set()
    for check in checks:
        began = time.monotonic()
        if missing := [name for name in check.packages if not find_spec(name)]:
            result = Result("not run", f"This Python lacks {', '.join(missing)}.")
        elif unmet := [name for name in check.after if name not in passed]:
            result = Result("not run", f"It needs the check {unmet[0]} to pass.")
        elif began >= deadline:
            result = Result("not run", "The time limit was reached. Raise it with --minutes.")
        else:
            result = runner.run(check, machine, min(deadline - began, seconds * CHECK_SHARE))
        result.seconds = round(time.monotonic() - began, 1)
        if result.status == "passed":
            passed.add(check.name)
        if check.name == "hardware":
            machine = replace(machine, hardware=result.figures)
        yield check.name, result


def show(name: str, result: Result) -> None:
    status = "FAILED" if result.status == "failed" else result.status
    print(f"{name:<19}{status:<8}{result.seconds:>6.1f} s  {result.detail}".rstrip(), flush=True)
    if result.log:
        print(textwrap.indent("\n".join(result.log[-8:]), "    "), flush=True)


def main(argv: list[str] | None = None) -> int:
    args = parse_arguments(argv)
    checks, gpu = chosen(args.only), not args.cpu
    results = {check.name: Result("not run", "The command ended before this check did.") for check in checks}
    set_environment(gpu)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that processes and files are cleaned up
    if not gpu:
        print("These checks run on the CPU at a tiny size. They show nothing about a GPU.")
    try:
        with tempfile.TemporaryDirectory(prefix="gpucourse-gpu-", ignore_cleanup_errors=True) as folder:
            report.write(args.out, gpu, results)  # now and after each check, in case this process is killed
            for name, result in run_checks(checks, Machine(gpu, Path(folder)), 60 * args.minutes):
                results[name] = result
                show(name, result)
                report.write(args.out, gpu, results)
    except OSError as error:
        print(f"Cannot write {args.out}, or a temporary file: {error}. See --out and TMPDIR.", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nStopped. The results so far are in {args.out}.", file=sys.stderr)
        return 130
    counts = Counter(result.status for result in results.values())
    print(f"\n{', '.join(f'{count} {status}' for status, count in counts.items())}. The figures are in {args.out}.")
    if results["hardware"].status != "passed":
        print(f"Nothing was checked. {results['hardware'].detail}", file=sys.stderr)
    return 0 if report.passed(results) else 1
