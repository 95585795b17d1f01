"""Run a notebook where it may be a job's own process: warn it, let it save its work, and requeue the job."""

import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from course import clusters
from course.batch import snapshots
from course.credentials import envfile, tokens
from course.errors import STOPPED, CourseError
from course.runner import engine, kernels, logs, notebooks, results
from course.runner.signals import Relay
from course.slurm import usage
from course.slurm.client import Slurm
from course.slurm.status import from_scontrol


def run(
    source: Path,
    output: Path,
    given: Mapping[str, str],
    relay: Relay,
    *,
    deadline: float | None = None,
    kernel: str | None = None,
    log_output: bool = False,
    requeues: int | None = None,
    as_submitted: bool = False,
) -> int:
    """Run a notebook, report on stdout, and return the exit status."""
    logs.make_private()
    notebook = snapshots.as_submitted(source) if as_submitted else notebooks.read(source)
    if output.exists() and source.exists() and output.samefile(source):
        raise CourseError(f"{output} is the notebook itself. Give another name for the executed copy.")
    envfile.load((workspace := clusters.nearest_workspace()).root)
    say = partial(logs.write, 1, values=tokens.known_values())
    if not kernel:
        kernel, remark = kernels.named_by(notebook)
        kernel = kernel or os.environ.get("COURSE_KERNEL")
        if remark:
            say(f"{remark}\n")
    for name, value in clusters.variables(workspace, other_python=bool(kernel)).items():
        os.environ.setdefault(name, value)
    job = _ThisJob(requeues) if requeues is not None and "SLURM_JOB_ID" in os.environ else None
    if job:
        job.begin(output)
    results.require_replaceable(output)
    with _measuring() as peak:
        outcome = engine.execute(
            notebook,
            output,
            given,
            deadline=deadline,
            kernel=kernel,
            progress=sys.stderr.isatty() and not log_output,
            relay=relay,
            echo=say if log_output else lambda text: None,
        )
    if "SLURM_JOB_ID" in os.environ:
        say(usage.log_line(sum(os.times()[:4]), max(peak)) + "\n")
    say(f"{outcome.failure or outcome.remark}\nThe executed notebook is {output}.\n")
    if not outcome.resumable:
        return int(outcome.failure is not None)
    if job:
        job.go_on(relay.received)
    return STOPPED


class _ThisJob:
    def __init__(self, requeues: int) -> None:
        env = os.environ
        # One task of every array has the array's own id, and to requeue that would restart all the others.
        in_array = "SLURM_ARRAY_TASK_ID" in env
        self._id = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"]
        self._restarts, self._requeues = int(env.get("SLURM_RESTART_COUNT", 0)), requeues
        self._slurm = Slurm("local", env)

    def begin(self, output: Path) -> None:
        if self._restarts:
            print(
                f"Job {self._id} starts again, after requeue {self._restarts} of at most {self._requeues}.", flush=True
            )
            if output.exists():
                (kept := output.parent / "stopped").mkdir(exist_ok=True)
                output.replace(kept / f"{output.stem}.{self._restarts}{output.suffix}")
        if self._restarts >= self._requeues:
            self._scontrol("update", f"JobId={self._id}", "Requeue=0")  # or Slurm would, at the next pre-emption

    def go_on(self, signals: list[signal.Signals]) -> None:
        """Requeue after a time limit. After a pre-emption Slurm does so itself, and after a scancel nobody may."""
        if self._restarts >= self._requeues:
            print(f"The job has had its {self._requeues} requeue(s), so it ends here. What it saved is kept.")
            return
        try:
            status = from_scontrol(self._slurm.run("scontrol", "show", "job", self._id))
        except CourseError as error:
            print(f"The job is not requeued, because its state is unknown: {error}")
            return
        if (status.state == "RUNNING" and signal.SIGTERM not in signals) or status.reason == "TimeLimit":
            self._scontrol("requeue", self._id)

    def _scontrol(self, *args: str) -> None:
        print("$ scontrol", *args, flush=True)
        try:
            self._slurm.run("scontrol", *args)
        except CourseError as error:
            print(f"Slurm refused: {error}", flush=True)


@contextmanager
def _measuring() -> Iterator[list[int]]:
    """Estimates of the peak memory of this process and its children, in bytes. The largest is the best."""
    peak, done = [0], threading.Event()

    def sample() -> None:
        us = psutil.Process()
        while not done.wait(2):
            with suppress(psutil.Error):
                peak[0] = max(peak[0], sum(p.memory_info().rss for p in (us, *us.children(recursive=True))))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield peak
    finally:
        done.set()
    # Samples miss a brief peak, and the system's own count misses all but the largest child.
    peak.append(1024 * sum(resource.getrusage(w).ru_maxrss for w in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
