"""Real Lmod and the training modules, in a dry run."""

import os
from pathlib import Path

from course.authoring.dryrun import DryRun
from course.errors import Unavailable
from course.practice.cluster import Cluster
from course.software import lmod, optional
from course.software.lmod import STICKY, run

__all__ = ["STICKY", "run", "use_lmod"]


def use_lmod(dry_run: DryRun, *loaded: str) -> None:
    """Put Lmod in place of the fake `module`, with `loaded` and the sticky modules loaded."""
    command = os.environ.get("LMOD_CMD", "")
    if not Path(command).is_file():
        command = str(Cluster().lmod() or "")
    if not command:
        raise Unavailable(lmod.NO_LMOD)
    functions = dry_run.root / "lmod.sh"
    functions.write_text(f'{lmod.MODULE_FUNCTION}\nml() {{ eval "$("${{LMOD_CMD%/*}}/ml_cmd" "$@")"; }}\n')
    modules = str(lmod.TRAINING / lmod.CORE)
    env = dry_run.env | {"LMOD_CMD": command, "MODULEPATH": f"{modules}:{optional.MODULEFILES}"}
    env |= {"COURSE_MODULES": modules, "COURSE_PROGRAMS": str(optional.folder())}
    env |= {"BASH_ENV": str(functions), "LMOD_IGNORE_CACHE": "1", "LMOD_PAGER": "none"}
    env["LMOD_SYSTEM_DEFAULT_MODULES"] = ":".join(STICKY)  # what `module reset` loads
    start = run("load", *STICKY, *loaded, env=env)
    if start.status:
        raise Unavailable(f"This machine's Lmod cannot load the training modules:\n{start.output}")
    dry_run.env = start.env
