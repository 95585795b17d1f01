"""Shell syntax, from ShellCheck where it is installed, and from bash itself."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator

from course.lint.findings import Finding, error_if, found
from course.lint.job import Job

SECONDS = 5

_CANNOT_PARSE = 1072
# ShellCheck's findings that mean a line does not do what it says. The rest is style, or is covered by other rules.
_ALWAYS_FAILS = {1035, 1066, 1068, 2281, 2283, 2290}
_LIKELY_FAILS = {1007, 1020, 1036, 1037, 1069, 1078, 1097, 1099, 1108, 2050, 2072, 2077, 2157, 2168, 2284, 2285}
_LIKELY_FAILS |= {2051, 2088, 2121, 2210}
_UNASSIGNED = 2154  # a job inherits variables, so this counts only if one of a like name is assigned


def rules(job: Job) -> Iterator[Finding]:
    if not job.commands:
        return
    text = "\n".join(job.lines[: job.body.last_line]) + "\n"
    try:
        comments = _shellcheck(text)
    except (subprocess.TimeoutExpired, OSError, ValueError, KeyError):
        comments = None
        message = f"ShellCheck failed, or took over {SECONDS} s, so only bash has checked the syntax."
        yield found("note", "shell-syntax", None, message, "Run shellcheck on the script to see why.")
    for line, code, message in comments or ():
        if code in _ALWAYS_FAILS | _LIKELY_FAILS or (code == _UNASSIGNED and "did you mean" in message):
            fix = f"See https://www.shellcheck.net/wiki/SC{code}"
            yield found(error_if(code in _ALWAYS_FAILS), "shell-syntax", line, message, fix)
    # ShellCheck gives up on a few things that bash takes, so bash decides.
    if (comments is None or any(code == _CANNOT_PARSE for _, code, _ in comments)) and (refusal := _bash(text)):
        line, message = refusal
        causes = sorted((code in (1072, 1073), at, said) for at, code, said in comments or () if code != 1009)
        line, fix = (
            causes[0][1:]
            if causes
            else (line, "Look for an unclosed quote, or a missing fi or done, on this line or above it.")
        )
        yield found("error", "shell-syntax", min(line, len(job.lines)), f"bash cannot read the script: {message}.", fix)


def _shellcheck(text: str) -> list[tuple[int, int, str]] | None:
    if not (program := shutil.which("shellcheck")):
        return None
    done = _run([program, "--norc", "--shell=bash", "--severity=warning", "--format=json1", "-"], text)
    return [(c["line"], c["code"], c["message"]) for c in json.loads(done.stdout)["comments"]]


def _bash(text: str) -> tuple[int, str] | None:
    if not (program := shutil.which("bash")):
        return None
    done = _run([program, "-n", "-O", "extglob"], text)  # -n reads, and runs nothing
    said = re.search(r"line (\d+): (?!warning)(.{1,120})", done.stderr)
    return (int(said[1]), said[2]) if done.returncode and said else None


def _run(command: list[str], text: str) -> subprocess.CompletedProcess[str]:
    # An empty environment, so that BASH_ENV and SHELLCHECK_OPTS cannot change the result.
    env = {"LC_ALL": "C.UTF-8", "PATH": "/usr/bin:/bin"}
    return subprocess.run(
        command, input=text, env=env, capture_output=True, encoding="utf-8", errors="replace", timeout=SECONDS
    )
