"""Lesson 02: modules and environments. Answers run against real Lmod."""

import hashlib
import json
import random
import re
import tempfile
import venv
from pathlib import Path
from typing import Any

from course.authoring import (
    DryRun,
    JobScript,
    Ran,
    Site,
    Untouched,
    Wrong,
    call,
    choices,
    commands,
    exercise,
    modules,
    short,
    text,
)


def _must_keep_sticky(loaded: list[str]) -> None:
    if gone := [name for name in modules.STICKY if f"{name}/1.0" not in loaded]:
        raise Wrong(f"That also removed {' and '.join(gone)}. Sticky modules must stay, so do not use --force.")


def _after_commands(answer: Any, program: str, *loaded_before: str) -> tuple[str, list[str]]:
    """Run shell commands. Return what `program --version` then says, and the modules then loaded."""
    code = commands(answer)
    with DryRun() as dry_run:
        modules.use_lmod(dry_run, *loaded_before)
        report = f'echo; echo "$({program} --version 2>/dev/null)|$LOADEDMODULES"'
        ran = dry_run.run(f"{code}\n{report}")
    if "has detected the following error" in ran.stderr or "|" not in ran.stdout or "not found" in ran.stderr:
        raise Wrong(f"One of your commands failed. {ran.complaint}")
    version, _, loaded = ran.stdout.splitlines()[-1].partition("|")
    if version and "count/" not in loaded and f"{program}/" not in loaded:
        raise Wrong(f"The shell finds {program}, but its module is not loaded. Use the `module` command.")
    return version, loaded.split(":")


@exercise(
    "In the output of `module avail`, (D) marks the version that you get if you give no version.",
    "A module's full name is NAME/VERSION. Write the command as you would in a terminal.",
)
def load_version(answer: Any, site: Site) -> None:
    version, _ = _after_commands(answer, "wordcount")
    if not version:
        raise Wrong("After your commands, the shell has no wordcount. Which `module` command adds it to PATH?")
    if version != "wordcount 2.0":
        raise Wrong(f"After your commands, `wordcount --version` says {version!r}. The default is not the newest.")


@exercise(
    'Run course.module("spider topwords/2.1") in a new cell, and read what must be loaded first.',
    "The order matters. Lmod can see the second module only after the first one is loaded.",
)
def load_topwords(answer: Any, site: Site) -> None:
    version, loaded = _after_commands(answer, "topwords")
    if version != "topwords 2.1":
        found = f"says {version!r}" if version else "finds no such program"
        raise Wrong(
            f"After your commands, `topwords --version` {found}, with {', '.join(loaded)} loaded. "
            "Load textkit first, and then topwords. `module spider topwords/2.1` says which version of textkit."
        )


@exercise(
    "One of the loaded modules conflicts with wordcount. Remove it before you load wordcount.",
    "`module purge` would also remove textkit. The text above names commands that remove only one module.",
)
def resolve_conflict(answer: Any, site: Site) -> None:
    version, loaded = _after_commands(answer, "wordcount", "textkit/2024", "oldcount")
    if version != "wordcount 2.0":
        found = f"says {version!r}" if version else "finds no such program"
        raise Wrong(f"After your commands, `wordcount --version` {found}. Load wordcount, and name version 2.0.")
    _must_keep_sticky(loaded)
    if "textkit/2024" not in loaded:
        raise Wrong("wordcount has the right version, but textkit/2024 is gone. Remove only the conflicting module.")


def _lua_advice(source: str) -> str:
    """Lua's own errors rarely name these mistakes."""
    code = re.sub(r"--.*", "", source)
    if found := re.search(r"\b(?:\w+_path|\w+env)\(\s*\$?([A-Z_]+)\s*[,)]", code):
        return f'Put quotes around the name, as in "{found[1]}". Without quotes, Lua looks for a Lua variable. '
    if re.search(r"(?m)^\s*(export |[A-Z_]+=|prepend-path|setenv +\w)", code):
        return "A modulefile is Lua code. Use the functions from the table, with their arguments in parentheses. "
    if re.search(r"(?m)(^|\s)#", code):
        return "In Lua, a comment starts with --, not with #. "
    if re.search(r"\broot\s*[+/]|,\s*bin\s*\)", code):
        return "To join two parts of a path, use pathJoin. Put quotes around a folder's name. "
    return ""


def _path_advice(added: list[str]) -> str:
    if any("$" in folder for folder in added):
        return "Lua does not replace a variable such as $HOME inside a string. Use pathJoin and the variable root."
    if any(folder.startswith("root") for folder in added):
        return 'With quotes, "root" is only a word. Write the Lua variable root without quotes.'
    return 'Add the folder that directly contains the program to "PATH", with no $ in that name.'


@exercise(
    'Compare with what course.module("show wordcount/2.0") printed. You need two lines.',
    "PATH is a list of folders that contain programs. The shell runs the first program that it finds.",
    'Lua does not replace $HOME in a string. Start from the variable `root`, and use pathJoin(root, "...").',
    points=2,
)
def modulefile(answer: Any, site: Site) -> None:
    source = text(answer, "a modulefile")
    with DryRun() as dry_run:
        modules.use_lmod(dry_run)
        root = dry_run.home / "apps/greet/1.0"
        dry_run.program("greet", "echo yours", root / "bin")
        dry_run.program("greet", "echo the system")
        (dry_run.work / "greet").mkdir()
        (dry_run.work / "greet/1.0.lua").write_text(source, encoding="utf-8")
        before = dry_run.env | {"MODULEPATH": str(dry_run.work)}
        done = modules.run("load", "greet/1.0", env=before)
        if done.status:
            raise Wrong(
                f"Lmod could not load your modulefile. {_lua_advice(source)}{Ran(1, '', done.output).complaint}"
            )
        old, new = before["PATH"].split(":"), done.env.get("PATH", "").split(":")
        added = [folder.replace(str(dry_run.home), "~") for folder in new if folder not in old]
        if not added and "GREET_HOME" not in done.env:
            if re.search(r"(?m)^\s*(\w+_path|\w+env|[A-Z_]+ *=)", source):
                raise Wrong(
                    "Your modulefile loads, but changes neither PATH nor GREET_HOME. Use the functions from the table, "
                    "and write each variable's name in capitals, in quotes and with no $."
                )
            raise Untouched("Your modulefile loads, but changes neither PATH nor GREET_HOME.")
        if not set(old) <= set(new):
            raise Wrong(
                "Loading it replaces PATH, so the shell cannot even find `ls`. Use the function that adds to a list."
            )
        if root / "bin" not in map(Path, new):
            raise Wrong(
                f"Loading it adds {added or 'nothing'} to PATH, but the program is ~/apps/greet/1.0/bin/greet. "
                + _path_advice(added)
            )
        dry_run.env = done.env
        if dry_run.run("greet").stdout.strip() != "yours":
            raise Wrong("Your folder is on PATH, but after the system's folders, so the shell runs another greet.")
        if Path(home := done.env.get("GREET_HOME", "")) != root:
            found = repr(home.replace(str(dry_run.home), "~")) if home else "not set"
            raise Wrong(f"After loading, GREET_HOME is {found}. It should be ~/apps/greet/1.0, the value of root.")
        if not set(old) <= set(modules.run("unload", "greet/1.0", env=done.env).env.get("PATH", "").split(":")):
            raise Wrong(
                "Loading works, but unloading removes all of PATH, because Lmod reverses setenv by deleting the "
                "variable. Use the function that adds to a list."
            )


@exercise(
    "hashlib.sha256(data).hexdigest() gives the checksum of some bytes, in lower case.",
    "Hash the content of the file, not its name. Read it as bytes, because an installer is not always text.",
    "Before you compare, remove the white space with str.strip, and convert to lower case with str.lower.",
)
def is_intact(answer: Any, site: Site) -> None:
    content = b"#!/bin/sh\r\n" + random.Random(0).randbytes(1_100_000) + b"\n"
    digest = hashlib.sha256(content).hexdigest()
    cases = (
        (
            content,
            digest,
            True,
            "an intact file",
            "Hash all of the file's bytes with SHA-256, and compare its hexdigest() with the published checksum.",
        ),
        (content[:-1] + b"!", digest, False, "a file whose last byte is damaged", "Hash the whole file, and compare."),
        (content, f"{digest[:-1]}{int(digest[-1] == '0')}", False, "a wrong last digit", "Compare all 64 digits."),
        (content, digest.upper(), True, "a checksum in capitals", "Convert it to lower case before you compare."),
        (
            content,
            f" \t{digest}\r\n",
            True,
            "a checksum with white space around it",
            "Remove spaces, tabs and line endings from both ends before you compare.",
        ),
        (
            content,
            "",
            False,
            "an empty checksum",
            "Compare for equality, with ==. An empty string is a part of every string.",
        ),
    )
    errors = {
        UnicodeError: "Read the file as bytes, with the mode 'rb' or with read_bytes().",
        TypeError: "`path` is a Path, and sha256 needs the bytes that are in that file.",
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "installer.sh"
        for data, published, expected, what, advice in cases:
            path.write_bytes(data)
            got = call(answer, path, published, shown=f"is_intact, given {what},", advice=errors)
            if not isinstance(got, bool):
                raise Wrong(f"is_intact returned {short(got)}. It should return True or False.")
            if got is not expected:
                raise Wrong(f"Given {what}, is_intact returned {short(got)}, and should return {expected}. {advice}")


_REPORT = """import json, os, sys
with open({result!r}, "w") as file:
    json.dump([sys.prefix, os.environ.get("LOADEDMODULES", "").split(":"), os.environ["PATH"].split(":")], file)
"""


_PURGE = "Remove all inherited modules first, with one command. The script cannot know which ones it will inherit."


def _inherit_modules(job: JobScript) -> None:
    """The lesson never names the last module, so a script cannot unload them all by name."""
    modules.use_lmod(job, "textkit/2024", "oldcount")
    (folder := job.root / "modules/other-project").mkdir(parents=True)
    (folder / "1.0.lua").write_text('setenv("OTHER_PROJECT", "1")\n')
    job.env["MODULEPATH"] += f":{folder.parent}"
    job.env = modules.run("load", "other-project", env=job.env).env


@exercise(
    "The directives are the same as for any small job: account, partition, time and log.",
    "Then write four commands: remove the inherited modules, load the module, activate the environment, run Python.",
    "`activate` must change the script's own shell. So read it with `source`, and do not run it as a program.",
    points=3,
)
def report_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=5) as job:
        if "bash" not in answer.partition("\n")[0]:
            raise Wrong("The first line starts sh, which has neither `module` nor `source`. The script needs bash.")
        if job.asked.gpus and not site.minimum(job.script.value("partition"), has_memory=True):
            raise Wrong("The script asks for a GPU, but this job does not use one. Remove that directive.")
        code = re.sub(r"#.*", "", answer)
        if not site.is_practice and re.search(r"(?s)\b(module|ml) +(-\S+ +)*(reset|restore)\b(?!.*\buse\b)", code):
            raise Wrong(
                "`module reset` also undoes `module use`, so the job would not find the course's modules. "
                "Add `module use $COURSE_MODULES` after it, or use `module purge`."
            )
        if re.search(r"-m +venv\b", code):
            raise Wrong("The environment envs/reviews already exists. The job should activate it, and not create it.")
        _inherit_modules(job)
        # The check has its own copy of the lesson's folder.
        job.source = re.sub(r"""(?m)^([^#\n]*?)[^\s"'=]*/work/02_modules\b""", rf"\g<1>{job.work}", job.source)
        if re.search(r"""(?m)(^|\s)"?(~|\$HOME|\$\{HOME\})?"?/envs/reviews""", code):
            raise Wrong("envs/reviews is in the folder from which you submit, so write no / or ~ or $HOME before it.")
        environment, result = job.work / "envs/reviews", job.root / "result.json"
        venv.create(environment, symlinks=True)
        (job.work / "report.py").write_text(_REPORT.format(result=str(result)))
        ran = job.submit()
        if "has detected the following error" in ran.stderr:
            error = Ran(1, "", ran.stderr[ran.stderr.index("has detected") - len("Lmod ") :]).complaint
            if "oldcount" in error:
                raise Wrong(f"The job inherited the module oldcount, which conflicts with wordcount. {_PURGE}")
            raise Wrong(f"A module command failed. {error}")
        if "activate: Permission denied" in ran.stderr:
            raise Wrong("`activate` is not a program. Read it with `source`, so that it changes the script's shell.")
        ran.must_succeed()
        if not result.exists():
            raise Wrong(f"Your script never ran report.py. {ran.complaint}".strip())
        prefix, loaded, path = json.loads(result.read_bytes())
        if Path(prefix).resolve() != environment:
            raise Wrong(
                "report.py ran, but not with the Python of envs/reviews. Activate the environment before you run "
                "Python. Use `source`, so that it is activated in the script's own shell."
            )
    if "wordcount/2.0" not in loaded:
        raise Wrong(
            f"report.py ran with {', '.join(loaded) or 'no modules'}. It needs wordcount/2.0, loaded after the purge."
        )
    _must_keep_sticky(loaded)
    if kept := [name for name in loaded if name in ("textkit/2024", "other-project/1.0")]:
        raise Wrong(f"In the check, the job inherited {' and '.join(kept)}, and report.py still had that. {_PURGE}")
    if str(environment / "bin") in path and any("wordcount" in x for x in path[: path.index(str(environment / "bin"))]):
        raise Wrong(
            "The environment was activated before the module was loaded, so the module's folder is first on PATH. "
            "If a module has its own python, the job then runs the wrong one. Activate the environment last."
        )


@exercise(
    "Use the table. Who provides the software? What can it contain? How many files does it have?",
    "An environment contains Python packages. Only one of the three can contain another operating system's libraries.",
)
def best_tool(answer: Any, site: Site) -> None:
    right = {
        "the centre's MPI, tuned for its network": (
            "module",
            "The centre has already built and tuned it. How does a centre provide software?",
        ),
        "three small Python packages that change weekly": (
            "environment",
            "Which of the three can you change yourself, in seconds, with pip?",
        ),
        "a paper's code that needs Ubuntu 20.04's libraries": (
            "container",
            "These are an operating system's libraries, and the centre does not offer them.",
        ),
        "200,000 files of packages, under a quota of 100,000": (
            "container",
            "Only one of the three stores all of your packages in a single file.",
        ),
    }
    choices(answer, ("module", "environment", "container"), right)
