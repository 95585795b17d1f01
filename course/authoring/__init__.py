"""What a lesson's `checks.py` imports. docs/writing-lessons.md describes each name."""

from course.authoring.dryrun import Call, DryRun, Ran
from course.authoring.fakes import JOB_ID, NODE
from course.authoring.jobscript import JobScript
from course.authoring.judging import call, choices, commands, text
from course.authoring.portable import must_work_in_a_job
from course.curriculum.exercises import Crashed, Untouched, Wrong, exercise, short
from course.errors import Unavailable
from course.sites import Site
from course.software.frameworks import require_tensorflow, require_torch

__all__ = [
    "JOB_ID",
    "NODE",
    "Call",
    "Crashed",
    "DryRun",
    "JobScript",
    "Ran",
    "Site",
    "Unavailable",
    "Untouched",
    "Wrong",
    "call",
    "choices",
    "commands",
    "exercise",
    "must_work_in_a_job",
    "require_tensorflow",
    "require_torch",
    "short",
    "text",
]
