"""Rules for habits from a terminal, a notebook or Windows, which do not carry over to a job script."""

import difflib
import re
from collections.abc import Iterator

from course.lint.bash import Command
from course.lint.findings import Finding, Severity, found
from course.lint.job import Job

_PYTHON = r"(?:\S*/)?python[\d.]*(?: -u)?"
_NO_INPUT = "and a job has nobody to type into it."
# Each pattern is matched against the start of a command's words, after any plain `srun`.
_WAITS_FOR_INPUT = (
    (r"salloc(?: -\S+(?: [^-\s]\S*)?)*+$", "salloc opens a shell", "Put its options in #SBATCH lines."),
    (
        r"(?:-.* )?--pty .*\b(?:ba|z)?sh(?: -\w+)?$",
        "srun --pty opens a shell",
        "Delete it: the script already runs in the job.",
    ),
    (r"(?:singularity|apptainer) shell ", "`shell` opens a shell", "Write `exec IMAGE COMMAND`."),
    (r"ssh [^-\s]\S*$", "ssh opens a shell", "Delete it: Slurm starts the script on a compute node."),
    (r"(?:i?python[\d.]*|R|julia)$", "This opens a prompt", "Put the code in a file, and name the file here."),
    (r"(?:vim?|nano|emacs)(?: [^-\s]\S*)?$", "This opens an editor", "Edit the file before you submit."),
    (
        r"(?:tmux|screen)(?!.* -\w*[dX])(?:$| new| -S)",
        "This opens a terminal",
        "Delete it: a job continues after you log out.",
    ),
    (r"(?:hf auth|huggingface-cli) login$", "This asks for a token", "Run it once on the login node."),
    (r"read (?:-\w+ )?-r?p ", "This asks a question", "Pass the answer as an argument of the script."),
)
_NOT_BASH = "This is not bash code, and a job script is run by bash."
_MODULE_FIX = "Write `module load NAME`, with spaces between several names."
_MISTAKES: tuple[tuple[str, Severity, str, str, str], ...] = (
    (
        rf"{_PYTHON} \S+\.ipynb(?: |$)",
        *("error", "wrong-interpreter", "Python cannot run a notebook."),
        "Write `papermill IN.ipynb OUT.ipynb`, or submit the notebook with `course submit`.",
    ),
    (r"(?:bash|sh|source) \S+\.py(?: |$)", "warning", "wrong-interpreter", "A shell cannot run Python.", "Use python."),
    (rf"{_PYTHON} \S+\.sh(?: |$)", "warning", "wrong-interpreter", "Python cannot run a shell script.", "Use bash."),
    (
        rf"{_PYTHON} -m \S+\.py(?: |$)",
        "warning",
        "wrong-interpreter",
        "-m takes a module, not a file.",
        "Take -m away.",
    ),
    (
        r"torchrun(?!.* --no.python)(?: -\S+(?: [\d$]\S*)?)*+ python[\d.]* ",
        *("error", "wrong-interpreter", "torchrun starts Python itself, and reads `python` as the script's name."),
        "Take `python` away.",
    ),
    (
        r"import [\w.]+(?: as \w+)?$|from [\w.]+ import ",
        *("warning", "wrong-interpreter", _NOT_BASH, "Put the Python in a file, and run `python FILE`."),
    ),
    (r"%%?[a-z]+(?: |$)|![a-z]", "error", "wrong-interpreter", _NOT_BASH, "Remove the notebook's % or !."),
    (r"setenv \w+ ", "warning", "wrong-interpreter", _NOT_BASH, "Write `export NAME=VALUE`."),
    (
        r"(?:source |\. )?\S*(?:Scripts/?activate\S*|/activate\.(?:csh|fish|bat|ps1))$",
        *("error", "wrong-interpreter", "This activates an environment for Windows, or for another shell."),
        "Make the environment on the cluster, and write `source ENV/bin/activate`.",
    ),
    (
        r"(?:Module|MODULE|modul|modules|moudle|modlue|mdoule) (?i:load) |module[-_]?load |load modules? ",
        *("error", "module-command", "There is no such command.", _MODULE_FIX),
    ),
    (r"module \w[\w.-]*/", "error", "module-command", "This does not say what to do with the module.", _MODULE_FIX),
    (r"module load .*\w,(?: |$)", "warning", "module-command", "The comma is part of the name.", _MODULE_FIX),
    (
        rf"{_PYTHON} .* --[\w-]+ = ",
        *("warning", "shell-syntax", "With spaces around it, the = is an argument of its own.", "Write --NAME=VALUE."),
    ),
)
_NEVER_ENDS = re.compile(
    r"watch |h?top$|nvtop|nvidia-smi .*(?:(?<= )-l|--loop)|tensorboard --logdir|tail -[fF] (?!.*--pid)"
)


def _after_srun(command: Command) -> list[str]:
    return command.argv[1:] if command.name == "srun" else command.argv


def known_mistakes(job: Job) -> Iterator[Finding]:
    has_docker = job.site and job.site.containers and job.site.containers.program == "docker"
    for command in job.commands:
        words = " ".join(_after_srun(command)[:100])[:2000]
        if command.end in ("(", ")", "|") and len(command.argv) == 1:
            continue  # a function's name, or a pattern of `case`
        for pattern, severity, rule, message, fix in _MISTAKES:
            if re.match(pattern, words):
                yield found(severity, rule, command.line, message, fix)
        if words.startswith("docker run ") and not has_docker:
            message = "Docker needs root, so few centres have it."
            yield found("note", "sudo", command.line, message, "Use `apptainer exec docker://IMAGE`.")
        for pattern, what, fix in _WAITS_FOR_INPUT if job.script.directives and not command.has_input else ():
            if re.match(pattern, words):
                yield found("warning", "interactive", command.line, f"{what}, {_NO_INPUT}", fix)


def never_ending(job: Job) -> Iterator[Finding]:
    last_work = max((c.line for c in job.commands if c.is_python or c.name in ("srun", "torchrun")), default=0)
    for command in job.commands:
        in_front = command.end in ("\n", ";") and not command.nested
        if in_front and command.line < last_work and _NEVER_ENDS.match(" ".join(command.argv[:20])):
            message = f"{command.name} runs until it is stopped, so the job never gets to line {last_work}."
            yield found("warning", "never-ends", command.line, message, "End the line with &.")


def modules(job: Job) -> Iterator[Finding]:
    loaded = purged = None
    for command in job.commands:
        action = "".join(command.argv[1:2]) if command.name == "module" else ""
        if action in ("load", "add") or command.name in ("ml", "source", ".", "conda"):
            loaded, purged = command if action else loaded, None
        elif action == "purge" and not command.nested:
            purged = loaded and command
        elif len(action) in (4, 5) and difflib.get_close_matches(action.lower(), ["load"], 1, 0.75):
            yield found("warning", "module-command", command.line, f"module has no {action!r}.", _MODULE_FIX)
        elif loaded and purged and command.is_python:
            message = f"This unloads the module of line {loaded.line} before line {command.line} can use it."
            yield found("warning", "module-command", purged.line, message, "Purge first, and then load.")
            purged = None


def paths(job: Job) -> Iterator[Finding]:
    for number, line in job.command_lines:
        if re.search(r"""[ ="'][A-Z]:[\\/][A-Za-z]{2}""", line.partition("#")[0]):
            fix = "Copy the files to the cluster, and give their path there."
            yield found("warning", "local-path", number, "This is a path on a Windows machine.", fix)
    for command in job.commands:
        program = "".join(_after_srun(command)[:1])
        if re.fullmatch(r"[\w.-]{1,100}\.py", program) and any((f / program).is_file() for f in job.folders):
            message = f"The shell looks for {program} on PATH, and not in this folder."
            yield found("warning", "wrong-interpreter", command.line, message, f"Write `python {program}`.")
        path = command.assigns.get("PATH", "$")
        if not command.argv and not re.search(r"[$`]|(?:^|:)(?:/usr)?/bin/?(?::|$)", path):
            message = "This replaces PATH, so the shell no longer finds srun, ls or any other usual command."
            yield found("warning", "lost-environment", command.line, message, 'Write PATH="FOLDER:$PATH".')
        for word in command.words[1:] if command.words[0].text == "export" else ():
            if not word.redirect and re.match(r"[/\d]|\$\{?[A-Z_]*PATH\}?=", word.bare or word.text):
                message = "export takes NAME=VALUE, with no $ before the name and no space in the value."
                yield found("error", "shell-syntax", word.line, message, "Remove the $ or the space.")
