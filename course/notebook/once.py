"""A shell command that submits jobs, in a cell that may be run any number of times."""

import hashlib
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

from course import clusters
from course.credentials.tokens import mask
from course.errors import CourseError
from course.files import locked, read_records, write_atomic
from course.slurm import inputs
from course.workspace import Workspace

FORMAT = 1


def once(command: str, *, reads: Sequence[str | Path] = (), may_fail: bool = False, again: bool = False) -> str:
    """Run a shell command, and show and return its output.

    If it has run here before, and the files that it names are unchanged, its earlier output is used instead.
    """
    cluster = clusters.slurm_for(Workspace.find()).name
    note = Path(".jobs", f"once-{hashlib.sha256(ascii((cluster, command)).encode()).hexdigest()[:16]}.json").absolute()
    print(mask(f"$ {command}"))
    with locked(note.with_suffix(".lock")):
        earlier = next((record for record in read_records(note) if record.get("format") == FORMAT), None)
        if earlier and not again and not inputs.changed(Path.cwd(), earlier["inputs"]):
            print(f"{earlier['output']}(This is its output from earlier. To run it again, add again=True.)")
            return str(earlier["output"])
        read = inputs.fingerprints(Path.cwd(), command, also=reads)
        done = subprocess.run(["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(output := mask(done.stdout), end="")
        if done.returncode and not may_fail:
            raise CourseError(f"The command ended with exit status {done.returncode}.")
        write_atomic(note, json.dumps({"format": FORMAT, "inputs": read, "output": output}))
    return output
