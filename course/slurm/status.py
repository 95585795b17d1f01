"""A job's state: read from scontrol or sacct, and put in plain words."""

import re
from dataclasses import dataclass, field, replace
from functools import partial

UNKNOWN = "UNKNOWN"

_ENDINGS = {
    "COMPLETED": "The script ran to its end and exited with status 0.",
    "FAILED": "The script ended with an exit status other than 0. Look for the first error in its log.",
    "CANCELLED": "The job was cancelled.",
    "TIMEOUT": "The job reached its --time, so Slurm stopped it.",
    "OUT_OF_MEMORY": "The job used more host memory than its --mem, so it was killed.",
    "NODE_FAIL": "The node failed. That is not your fault: submit again.",
    "BOOT_FAIL": "The node did not start. That is not your fault: submit again.",
    "PREEMPTED": "A job of higher priority took the node.",
    "DEADLINE": "The job could not finish before its --deadline.",
    "REVOKED": "Another cluster of the federation took the job.",
    UNKNOWN: "Slurm no longer remembers how this job ended. Its log says how far it got.",
}
_ACTIVE = {
    "RUNNING": "The script is running.",
    "CONFIGURING": "The nodes are being made ready.",
    "COMPLETING": "The script has ended, and Slurm is cleaning up.",
    "SUSPENDED": "The job is paused to let another one run.",
    "STOPPED": "The job was paused with SIGSTOP, and keeps its resources.",
    "SIGNALING": "Slurm is sending the job a signal.",
    "RESIZING": "The job is changing its number of nodes.",
    "STAGE_OUT": "The script has ended, and its files are being copied out.",
    **dict.fromkeys(("REQUEUED", "REQUEUE_FED", "EXPEDITING"), "The job is on its way back into the queue."),
    **dict.fromkeys(
        ("REQUEUE_HOLD", "SPECIAL_EXIT", "RESV_DEL_HOLD"),
        "The job is back in the queue, on hold. `scontrol release JOBID` releases it.",
    ),
}
# First match wins.
_REASONS = (
    (r"None$", "The scheduler has not looked at it yet."),
    (r"Resources", "It is next in line, and waits for GPUs, cores or memory to become free."),
    (r"Priority", "Other jobs are ahead of it. With a shorter --time, it may fit in before them."),
    (r"BeginTime", "It may not start yet, because of --begin or a recent requeue."),
    (r"DependencyNever", "A job that it depends on did not end as required, so it will never start. Cancel it."),
    (r"Dependency", "It waits for another job to end."),
    (r"JobHeldUser", "You put it on hold. `scontrol release JOBID` releases it."),
    (r"JobHeldAdmin|launch.failed", "Slurm or an administrator put it on hold. Ask the centre's support."),
    (r"PartitionTimeLimit", "Its --time is over the partition's limit, so it will never start. Cancel it."),
    (
        r"Partition(Node|Config)|BadConstraints",
        "The partition has no nodes that fit. Cancel it and ask for less.",
    ),
    (r"Partition(Down|Inactive)", "The partition is closed for now."),
    (r"ReqNodeNotAvail|Nodes.required", "Nodes that it needs are busy, down or reserved for maintenance."),
    (r"Reservation", "Its reservation has not begun, or is full."),
    (r"Invalid(Account|QOS)", "You may not use this account or QOS. Cancel it and correct the script."),
    (r"(Assoc|QOS).*Minutes", "The project has too few hours left for this job."),
    (r"(Assoc|QOS).*PerJob", "It asks for more than one job may have. Cancel it and ask for less."),
    (
        r"Assoc|QOS|Max|JobArrayTaskLimit",
        "You or your project are at a limit. It starts when other jobs end.",
    ),
)


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = "None"
    elapsed: str = ""
    limit: str = ""
    nodes: str = ""
    exit_code: str = ""
    log: str = ""
    restarts: str = ""  # how often it has been requeued
    tasks: dict[str, str] = field(default_factory=dict, repr=False, compare=False)  # of an array: each one's state

    @property
    def ended(self) -> bool:
        return self.state in _ENDINGS

    @property
    def explanation(self) -> str:
        if self.state == "PENDING":
            words = next((words for pattern, words in _REASONS if re.match(pattern, self.reason)), "")
            return words if self.reason == "None" else f"Waiting ({self.reason}). {words}".strip()
        return _ENDINGS.get(self.state) or _ACTIVE.get(self.state, "")


def from_scontrol(text: str) -> Status:
    """Read `scontrol show job`. Its `--json` differs between versions; this text does not."""
    records = [(record, _scontrol_record(record)) for record in scontrol_records(text)]
    tasks = {task: status.state for record, status in records for task in _array_tasks(record)}
    return replace(_overall([status for _, status in records]), tasks=tasks)


def with_forgotten_tasks(status: Status, earlier: dict[str, str]) -> Status:
    """Add the tasks of an array that the controller no longer shows. One that was not seen to end is UNKNOWN."""
    tasks = {task: state if state in _ENDINGS else UNKNOWN for task, state in earlier.items()} | status.tasks
    failures = [state for state in tasks.values() if state not in ("COMPLETED", UNKNOWN)]
    if status.state in ("COMPLETED", UNKNOWN) and (failures or UNKNOWN in tasks.values()):
        status = replace(status, state=failures[0] if failures else UNKNOWN, exit_code="")
    return replace(status, tasks=tasks)


def _array_tasks(record: str) -> list[str]:
    """Tasks that wait share a record, which lists them as in 1,4-10:2%3."""
    listed = re.match(r"\d+ ArrayJobId=\d+ ArrayTaskId=([\d,:.-]+)", record)
    ranges = (
        (re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", part) for part in listed[1].split(",")) if listed else ()
    )
    return [str(task) for r in ranges if r for task in range(int(r[1]), int(r[2] or r[1]) + 1, int(r[3] or 1))]


def scontrol_records(text: str) -> list[str]:
    return re.split(r"(?m)^JobId=", text)[1:]


def scontrol_field(record: str, pattern: str) -> str:
    # Anchored to the start of a line, since names and paths are free text.
    match = re.search(rf"(?m)^ +{pattern}", record)
    return match[1] if match and match[1] != "(null)" else ""


def _scontrol_record(record: str) -> Status:
    read = partial(scontrol_field, record)
    return Status(
        state=read(r"JobState=(\S+)") or UNKNOWN,
        reason=read(r"JobState=\S+ Reason=(\S+)"),
        elapsed=read(r"RunTime=(\S+)"),
        limit=read(r"RunTime=\S+ TimeLimit=(\S+)"),
        nodes=read(r"NodeList=(\S*)"),
        exit_code=read(r"Requeue=.* ExitCode=(\S+)"),
        log=read(r"StdOut=(.*)"),
        restarts=read(r"Requeue=\d+ Restarts=([1-9]\d*)"),
    )


SACCT_FIELDS = "State,Elapsed,Timelimit,NodeList,ExitCode"


def from_sacct(text: str, only_ended: bool = False) -> Status:
    """Read `sacct --allocations --noheader --parsable2` with SACCT_FIELDS."""
    rows = (row for line in text.splitlines() if len(row := line.split("|")) == 5)
    # The state may read "CANCELLED by 1234".
    tasks = [
        Status(state.partition(" ")[0], "None", ran, limit, nodes, code) for state, ran, limit, nodes, code in rows
    ]
    return _overall([task for task in tasks if task.ended or not only_ended])


def _overall(tasks: list[Status]) -> Status:
    """One status for all tasks of an array: active while any is, and completed only if all are."""
    return min(
        tasks,
        key=lambda task: (task.ended, task.state != "RUNNING", task.state == "COMPLETED"),
        default=Status(UNKNOWN),
    )
