"""Lesson 04: caches, staging, tokens and git. Answers run against real git, tar and the real hub client."""

import os
import re
import shlex
import shutil
import stat
from pathlib import Path
from typing import Any
from unittest import mock

from course.authoring import (
    DryRun,
    JobScript,
    Ran,
    Site,
    Unavailable,
    Wrong,
    call,
    choices,
    commands,
    exercise,
    hub,
    short,
)

# `rm -rf "$typo"/*` must not reach the participant's own files.
_CAREFUL_RM = """for word; do
    case $word in -*|'') continue ;; esac
    case $(python -c 'import os, sys; print(os.path.realpath(sys.argv[1]))' "$word") in
        {root}/*) ;;
        *) printf %s "$word" >{root}/outside; exit 1 ;;
    esac
done
PATH=/usr/bin:/bin exec rm "$@"
"""


def _run(dry_run: DryRun, code: str, *args: str) -> Ran:
    dry_run.program("rm", _CAREFUL_RM.format(root=shlex.quote(str(dry_run.root))))
    ran = dry_run.submit(*args) if isinstance(dry_run, JobScript) else dry_run.run(code, *args)
    if (outside := dry_run.root / "outside").exists():
        raise Wrong(
            f"Your lines tried to remove {short(outside.read_text(errors='replace'))}, which they did not make. "
            "The check stopped that. Is a variable's name misspelt, so that its value is empty?"
        )
    return ran


def _must_quote(ran: Ran, code: str, variable: str) -> None:
    """The check's paths have a space, and a program's message about half of a path does not help."""
    if not ran.status:
        return
    bare = re.findall(r"\$\{?(\w+)", re.sub(r'(?m)"[^"\n]*"|^\s*(#|\w+=\$\{?\w).*', "", code))
    if variable in bare or (
        bare and variable == "LOCAL" and re.search(r"/local\b(?! disk)|(?<!local )disk/", ran.stderr)
    ):
        name = variable if variable in bare else bare[0]
        why = f"In the check, ${name} has a space in it, so put it in double quotes."
        raise Wrong(
            f"When the check ran your script, it exited with status {ran.status}. {why} {ran.complaint}".strip()
        )


def _prepare(dry_run: DryRun, code: str, program: str = "git") -> str:
    """Run the check's own shell code, which needs `program`, and return what it prints."""
    if not (found := shutil.which(program)):
        raise Unavailable(f"This check needs {program}, and this machine has none. Install it, or load its module.")
    dry_run.program(program, f'exec {shlex.quote(found)} "$@"')
    dry_run.env |= {f"GIT_{who}_{what}": "participant" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    ran = dry_run.run(f"set -e\n{code}")
    if ran.status:
        raise Unavailable(f"This machine's {program} could not set up the check. {ran.complaint}")
    return ran.stdout


def _seen(path: Path) -> list[str]:
    """What a stand-in program noted when it last ran, which is then forgotten."""
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return lines


@exercise(
    "A program sees only the variables that were exported.",
    "Set three variables, and remove or change the old one. The table says which variable overrides which.",
    'Begin each path with "$SCRATCH", in double quotes, with no spaces around the = sign.',
)
def cache_settings(answer: Any, site: Site) -> None:
    code = commands(answer)
    with DryRun() as dry_run:
        (scratch := dry_run.root / "my scratch").mkdir()
        dry_run.env |= {"SCRATCH": str(scratch), "HF_HUB_CACHE": str(dry_run.home / "old-cache")}
        _run(dry_run, f"{code}\nenv -0 >{shlex.quote(str(dry_run.root / 'after'))}").must_succeed()
        if not (after := dry_run.root / "after").exists():
            raise Wrong("Your lines end the script, so no program would start after them.")
        env = dict(line.partition("=")[::2] for line in after.read_text().split("\0"))
        if env.get("SCRATCH") != str(scratch):
            raise Wrong("Your lines change SCRATCH. It already holds the right path, so only use it.")
        if "HF_HOME" not in env and "XDG_CACHE_HOME" in env:  # the library's own default
            env["HF_HOME"] = f"{env['XDG_CACHE_HOME']}/huggingface"
        for name in ("HF_HOME", "TFDS_DATA_DIR"):
            if name not in env:
                raise Wrong(
                    f"A program that starts after your lines does not see {name}. "
                    "Is it set and exported, with no spaces around the = sign?"
                )
        for name in ("HF_HOME", "TFDS_DATA_DIR", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRANSFORMERS_CACHE"):
            if name in env and not Path(os.path.normpath(env[name])).is_relative_to(scratch):
                shown = env[name].replace(str(dry_run.home), "~").replace(str(dry_run.root), "")
                why = "Begin the path with $SCRATCH, including the $, and then a /."
                if name == "HF_HUB_CACHE" and shown in ("", "~/old-cache"):
                    why = "It overrides HF_HOME, even when it is empty. To remove it, give unset its name, with no $."
                elif "$" in shown:
                    why = "The shell replaces variables in double quotes, and not in single ones."
                raise Wrong(f"{name} is {shown!r}, which is not in $SCRATCH ('/my scratch' in this check). {why}")
    offline = env.get("HF_HUB_OFFLINE") or env.get("TRANSFORMERS_OFFLINE", "")  # as the library reads them
    if offline.upper() not in ("1", "ON", "YES", "TRUE"):
        raise Wrong(
            "The caches are right, but a program would still try to reach the hub. "
            "Export the variable that forbids that, as the lesson's first job does."
        )


@exercise(
    "Begin with the three lines of the example, and replace /some/disk with the node's disk.",
    "The archive holds a folder named reviews, so after unpacking, reviews is inside your own folder.",
    "Stay in the current folder, where the archive and count.sh are. Put every variable in double quotes.",
    points=2,
)
def staging(answer: Any, site: Site) -> None:
    code = commands(answer)
    with DryRun() as dry_run:
        (local := dry_run.root / "local disk").mkdir()
        (neighbour := local / "another-job").touch()
        _prepare(
            dry_run, "mkdir reviews; touch reviews/{1,2}.txt; tar -czf reviews.tar.gz reviews; rm -r reviews", "tar"
        )
        note, folders = dry_run.root / "seen", []
        for job, status in (("101", 0), ("102", 3)):
            counting = f'(test -n "$1" && cd "$1" && pwd -P && ls) >{shlex.quote(str(note))}; exit {status}\n'
            (dry_run.work / "count.sh").write_text(counting)
            dry_run.env["LOCAL"] = str(local)
            dry_run.set_job(job)
            ran = _run(dry_run, code)
            if not (dry_run.work / "reviews.tar.gz").exists():
                raise Wrong("Your lines moved or removed reviews.tar.gz. The next job needs it too.")
            if not status:
                _must_quote(ran, code, "LOCAL")
                ran.must_succeed()
            folder, *files = _seen(note) or [""]
            if files != ["1.txt", "2.txt"]:
                found = f"got a folder that holds {short(files)}" if folder else "was not run on a folder that exists"
                raise Wrong(f"count.sh {found}. Give it the unpacked folder `reviews`. {ran.complaint}".strip())
            if not Path(folder).is_relative_to(local):
                raise Wrong("count.sh found the reviews, but they were not in $LOCAL, the node's own disk.")
            if not neighbour.exists():
                raise Wrong("Your lines removed another job's file from $LOCAL. Remove only a folder of your own.")
            if set(local.iterdir()) != {neighbour}:
                when = "When count.sh failed, your" if status else "Your"
                why = "Use trap, as in the example: its command runs whether the script succeeds or fails."
                if not status and re.search(r"""rm -\w+ +\$""", code):
                    why = "The path has a space in it, so rm needs double quotes around the variable."
                raise Wrong(f"{when} files stayed on the node's disk. {why}")
            if left := {path.name for path in dry_run.work.iterdir()} - {"reviews.tar.gz", "count.sh"}:
                raise Wrong(f"Your lines left {min(left)!r} in the current folder. Is a variable not in double quotes?")
            folders.append(folder)
        if not ran.status:
            raise Wrong("count.sh failed, but your lines ended with status 0, so the job would show as COMPLETED.")
    if folders[0] == folders[1]:
        raise Wrong("Two jobs used the same folder. The job that ends first would remove the other job's data.")


@exercise(
    "Make the call of the cell above, with your function's three arguments. If it raises no error, you have access.",
    "Catch GatedRepoError only, and read error.response.status_code.",
    "The hub's reply is the same for both kinds of 401. But your function knows whether it sent a token.",
    points=2,
)
def access(answer: Any, site: Site) -> None:
    cases = (
        (hub.GATED, hub.GRANTED, "a token that has access", "ok", ""),
        (hub.GATED, False, "no token", "no token", "The status is 401, and no token was sent."),
        (hub.GATED, hub.REVOKED, "a revoked token", "wrong token", "The status is 401, but a token was sent."),
        (hub.GATED, hub.NOT_GRANTED, "a valid token without access", "not granted", "What is the status?"),
        (hub.OPEN, False, "an open model and no token", "ok", "Only the hub knows whether a token is needed."),
    )
    with hub.serve() as server:
        for name, token, what, expected, nudge in cases:
            server.asked.clear()
            got = call(answer, name, token, server.url, shown=f"access, given {what},")
            if not isinstance(got, str) or got != expected:
                nudge = nudge or "Do you pass the token to HfApi?"
                raise Wrong(f"Given {what}, access returned {short(got)}, and should return {expected!r}. {nudge}")
            if not server.asked:
                raise Wrong(f"Given {what}, access answered without asking the hub.")
        os.environ["HF_TOKEN"] = hub.GRANTED  # until the stand-in ends
        if call(answer, hub.GATED, False, server.url, shown="access, given no token,") != "no token":
            raise Wrong(
                "Given token=False, access sent the token that is saved on the machine. Pass False to HfApi "
                "unchanged. With None, or with no token argument, the library looks for a saved token."
            )
        _must_raise(answer, "stand-in/no-such-model", server.url, 404, "For a model that does not exist")
        with mock.patch.object(server, "reply", return_value=(400, {}, b"")):
            _must_raise(answer, hub.GATED, server.url, 400, "When the hub replied with status 400")


def _must_raise(access: Any, name: str, endpoint: str, status: int, when: str) -> None:
    try:
        did = f"returned {short(access(name, hub.GRANTED, endpoint))}"
    except Exception as error:
        if getattr(getattr(error, "response", None), "status_code", None) == status:
            return
        did = f"raised another error, {type(error).__name__}"
    raise Wrong(f"{when}, access {did}. The hub's error must reach the caller, so catch only GatedRepoError.")


@exercise(
    "You need three commands, one for each point.",
    "A name in .gitignore has no effect on a file that you have already added with git add.",
    "> replaces a file's lines, and >> adds to them. Without --cached, git rm also deletes the file itself.",
)
def keep_secret(answer: Any, site: Site) -> None:
    code, secret = commands(answer), f"HF_TOKEN={hub.GRANTED}\n"
    with DryRun() as dry_run:
        (file := dry_run.work / ".env").write_text(secret)
        file.chmod(0o644)
        first = "echo '*.out' >.gitignore; echo pass >train.py; git add .gitignore train.py; git commit -qm first"
        _prepare(dry_run, f"git init -q; {first}; git add .")
        _run(dry_run, code).must_succeed()

        def git(words: str) -> str:
            return dry_run.run(f"git {words} 2>&1").stdout.strip()

        if not file.exists() or file.read_text(errors="replace") != secret:
            raise Wrong("Your .env is gone or changed, so the token is lost. Remove the file only from git.")
        if git("log --all --format=%h -- .env"):
            raise Wrong("Your commands made a commit with .env in it, so the token is now in the history.")
        if git("ls-files .env"):
            raise Wrong(".env would still be in the next commit. Ignoring a file does not undo `git add`.")
        if not git("check-ignore -v .env").startswith(".gitignore:") or not git("check-ignore .env"):
            raise Wrong(".gitignore does not name .env, so `git add .` could add it again, here or in a clone.")
        if not git("check-ignore job.out"):
            raise Wrong(".gitignore has lost the line that it had. > replaces a file's lines.")
        if git("ls-files train.py .gitignore").split() != [".gitignore", "train.py"]:
            raise Wrong(
                "Git no longer tracks your other files, so the next commit would delete them. Remove only .env."
            )
        if ignored := git("check-ignore --no-index train.py .gitignore environment.yml"):
            raise Wrong(f".gitignore now also matches other files, such as {ignored.split()[0]}. Name only .env.")
        mode = file.stat().st_mode
    if mode & (stat.S_IRWXG | stat.S_IRWXO) or not mode & stat.S_IRUSR:
        raise Wrong(f"Git is right, but .env has the permissions {stat.filemode(mode)}. Only you should have access.")


_HISTORY = """git init -q --bare "the remote.git"; git -C "the remote.git" symbolic-ref HEAD refs/heads/main
git init -q mine; cd mine
for version in older submitted newer unpushed; do
    echo "(echo $version; pwd -P) >\\"\\$SEEN\\"; exit \\${STATUS:-0}" >train.sh
    git add train.sh; git commit -qm $version; git rev-parse HEAD
done
git push -q "../the remote.git" HEAD~1:refs/heads/main
"""


@exercise(
    "After the directives, begin as you did for staging: stop at a failure, make a folder, and set a trap.",
    "Then clone into that folder, change to it with cd, check out the commit, print its id, and run train.sh.",
    'Write "$1" and "$2" in double quotes. Without set -e, the script continues after a failed checkout.',
    points=3,
)
def exact_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=5) as dry_run:
        older, submitted, newest, unpushed = _prepare(
            dry_run, f"cd {shlex.quote(str(dry_run.home))}\n{_HISTORY}"
        ).split()
        (temporary := dry_run.root / "tmp").mkdir()
        remote, note = str(dry_run.home / "the remote.git"), dry_run.root / "seen"
        folders: list[str] = []
        dry_run.env |= {"SEEN": str(note), "TMPDIR": str(temporary)}

        def must_leave_nothing(when: str) -> None:
            if (
                any(temporary.iterdir())
                or any(dry_run.work.glob("**/.git"))
                or (folders and Path(folders[-1]).exists())
            ):
                raise Wrong(
                    f"{when}, the job's folder was still there. "
                    "Remove it with trap, whose command runs whether the script succeeds or fails."
                )

        for job, commit, version in (("101", submitted, "submitted"), ("102", older, "older")):
            dry_run.set_job(job)
            _must_quote(ran := _run(dry_run, answer, remote, commit), answer, "1")
            ran.must_succeed()
            if not (seen := _seen(note)):
                raise Wrong(f"Your script never ran the clone's train.sh. {ran.complaint}".strip())
            if seen[0] != version:
                raise Wrong("Your script trained with another commit than $2. A new clone is at the newest commit.")
            if newest[:7] in ran.stdout and commit[:7] not in ran.stdout:
                raise Wrong(
                    "The right commit ran, but the log has the newest commit's id. Print it after the checkout."
                )
            if commit[:7] not in ran.stdout + ran.stderr:
                raise Wrong("The right commit ran, but the log does not have its id.")
            if Path(seen[1]) == dry_run.work:
                raise Wrong("train.sh ran in the folder from which the job was submitted. First cd into the clone.")
            folders.append(seen[1])
            must_leave_nothing("When the script had ended")
        if folders[0] == folders[1]:
            raise Wrong("Two jobs used the same folder. If they ran together, each would change the other's code.")
        ran = _run(dry_run, answer, remote, unpushed)
        if _seen(note):
            raise Wrong(
                "Given a commit that was never pushed, your script trained with another commit. "
                "It must stop when the checkout fails."
            )
        if not ran.status:
            raise Wrong("Given a commit that was never pushed, your script ended with status 0, which means success.")
        must_leave_nothing("After a failed checkout")
        dry_run.env["STATUS"] = "3"
        if not _run(dry_run, answer, remote, submitted).status:
            raise Wrong("train.sh failed, but your script ended with status 0, so the job would show as COMPLETED.")
        folders += _seen(note)[1:]
        must_leave_nothing("After train.sh had failed")


@exercise(
    "For each one, ask: is it secret? Is it large? Could you make it or download it again?",
    "Git LFS is only for large files that rarely change and must match the code.",
)
def best_place(answer: Any, site: Site) -> None:
    right = {
        "the job script": ("git", "It is a small text file, and you need it to repeat the result."),
        "300 MB of test images that must match the code": ("lfs", "They need versions, but are too large for git."),
        "a 16 GB checkpoint every hour": ("scratch", "A repository would keep every checkpoint permanently."),
        "the key to your experiment tracker": (".env", "Anybody who has the key can use your account."),
        "a model from the hub": ("scratch", "It can be downloaded again. The code needs only its name."),
    }
    choices(answer, ("git", "lfs", "scratch", ".env"), right)
