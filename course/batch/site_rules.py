"""What a site's rules add to a job at the moment of submission. It goes on sbatch's command line, where it is shown."""

import os
import socket
from dataclasses import dataclass, field

from course.errors import CourseError
from course.jobscripts import writer
from course.lint.job import has_gpus, has_memory
from course.sites import Site
from course.slurm.client import Slurm
from course.slurm.request import request
from course.slurm.script import Script

_VARIABLES = ("SBATCH_RESERVATION", "SLURM_RESERVATION")  # sbatch's and srun's


@dataclass
class Additions:
    options: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)


def additions(site: Site, script: Script) -> Additions:
    """Today's reservation, and what the site refuses a job without."""
    partition = script.value("partition")
    added = Additions(site.minimum(partition, has_memory(script), has_gpus(script)))
    if added.options:
        added.reasons.append(f"{site.title} refuses a job without {' and '.join(added.options)}, so that is added.")
    if not writer.inherits(site) and not script.find("export"):
        added.options.append("--export=ALL")
        added.reasons.append("Jobs here get none of your variables by default. --export=ALL passes them on.")
    named, current = script.value("reservation"), site.reservation(partition)
    if over := site.ended(named):
        added.reasons.append(f"Reservation {named} ended at {over.end:%Y-%m-%d %H:%M}, so the job does not use it.")
    wanted = named if named and not over else current.name if current else ""
    # sbatch lets this variable beat the script's own directive, and `follow_reservations` may have set it.
    inherited = os.environ.get(_VARIABLES[0]) in {each.name for each in site.reservations}
    if inherited or wanted != (named or ""):
        added.options.append(f"--reservation={wanted}")
    return added


def stay_with_files(site: Site, script: Script, slurm: Slurm) -> list[str]:
    """Where nodes share no file system, the option that keeps a job on this machine, which has its files."""
    if site.storage.shared or site.on_practice:
        return []
    host = socket.gethostname().partition(".")[0]
    rows = (line.split() for line in slurm.run("sinfo", "--noheader", "--Node", "--format=%N %n").splitlines())
    here = next((row[0] for row in rows if host in (name.partition(".")[0] for name in row)), None)
    cause = f"The nodes of {site.title} share no file system, and this job's files are on {host}"
    if not here:
        raise CourseError(f"{cause}, which runs no jobs. Log in to a node with GPUs, and keep your workspace there.")
    if request(script).nodes > 1 or script.value("nodelist") not in (None, here):
        raise CourseError(
            f"{cause} only. Run it on that node alone, or bring the files to the others with git and use sbatch "
            "yourself. The log and the results then stay on the job's first node."
        )
    return [f"--nodelist={here}"]


def follow_reservations(site: Site) -> None:
    """Point plain `srun` and `sbatch` at the reservation of the moment. A kernel may live for days."""
    current = site.reservation()
    for variable in _VARIABLES:
        if current:
            os.environ[variable] = current.name
        elif os.environ.get(variable) in {each.name for each in site.reservations}:
            del os.environ[variable]
