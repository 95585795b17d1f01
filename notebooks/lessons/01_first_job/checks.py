"""Lesson 01: a first job."""

import getopt
import numbers
import re
import shlex
import shutil
import socket
from typing import Any

from course.authoring import (
    JOB_ID,
    NODE,
    DryRun,
    JobScript,
    Ran,
    Site,
    Wrong,
    call,
    choices,
    commands,
    exercise,
    short,
    text,
)


@exercise(
    "Ask two questions about each task. Does it need a GPU or many cores? Does it need the internet?",
    "The login node is shared by all users, and can reach the internet. Only compute nodes are for heavy work.",
)
def where(answer: Any, site: Site) -> None:
    right = {
        "edit a job script": ("login", "An editor needs very few resources, so it does not need a job."),
        "train for two minutes, as a test": (
            "compute",
            "Even a short test needs a GPU, or uses cores that all other users share.",
        ),
        "download a model": ("login", "Which kind of node can reach the internet?"),
        "tokenize 50 GB of text on 32 cores": (
            "compute",
            "It needs no GPU, but it would take 32 cores away from the other users of the login node.",
        ),
        "see whether a job has started": ("login", "That is one quick question to Slurm, so it does not need a job."),
    }
    choices(answer, ("login", "compute"), right)


_LOGIN, _GATEWAY = "login.example.org", "gate.example.org"


@exercise(
    "The command has the form `scp OPTIONS SOURCE DESTINATION`. A remote path is written as user@host:path.",
    "You need two options: one to copy a folder, and one to name the gateway. Both are in the examples above.",
)
def copy_command(answer: Any, site: Site) -> None:
    with DryRun() as dry_run:
        for folder in (dry_run.work, dry_run.home):
            (folder / "reviews").mkdir()
        for name in ("a.txt", "b.txt"):
            (dry_run.work / "reviews" / name).touch()
        (ran := dry_run.run(commands(answer))).must_succeed()
        if len(copies := ran.calls("scp")) != 1:
            raise Wrong(f"Your command ran scp {len(copies)} times. It should run scp once.")
        words = [word.replace(str(dry_run.home), "~").replace(str(dry_run.work), ".") for word in copies[0].args]
        options, host = _judge_paths(words)
        route = _route_by_openssh(dry_run, words) or _route_from_options(options, host)
    _judge_route(route)
    if "-r" not in dict(options):
        raise Wrong("scp would say 'reviews: not a regular file'. It needs an option to copy a whole folder.")


def _judge_paths(words: list[str]) -> tuple[list[tuple[str, str]], str]:
    """Return scp's options, and the destination's user@host."""
    try:
        options, paths = getopt.getopt(words, "346ABCOpqRrsTvc:F:i:J:l:o:P:")
    except getopt.GetoptError as error:
        raise Wrong(f"scp would refuse this: {error}.") from None
    if late := [word for word in paths if word.startswith("-")]:
        raise Wrong(f"scp would treat {late[0]} as the name of a file. Its options go before the source.")
    if dict(options).get("-J", "").startswith("-"):
        raise Wrong("The gateway must come directly after -J.")
    if "reviews/a.txt" in (path.removeprefix("./") for path in paths):
        raise Wrong("This copies the files inside reviews. Ada wants to copy the folder itself.")
    if len(paths) != 2:
        raise Wrong(
            f"Apart from its options, scp got {paths}. It needs one source and one destination. "
            "The gateway is the value of an option."
        )
    source, destination = paths
    if ":" in source:
        raise Wrong(f"This copies from {source} to the laptop. scp takes the source first, and then the destination.")
    destination = re.sub(r"^scp://([^/:]+)(?::22)?/", r"\1:", destination)
    host, colon, folder = destination.partition(":")
    if not colon or "/" in host:
        raise Wrong(f"With no colon after the host, {destination!r} is a local name. scp would copy to the laptop.")
    if source.removeprefix("./").rstrip("/") != "reviews":
        raise Wrong(f"This copies {source!r}. The folder is called reviews, and is in the current folder.")
    if folder.startswith("scratch/"):
        raise Wrong(f"A remote path with no / in front starts in the home folder, so this is ~/{folder}.")
    if folder.rstrip("/") not in ("/scratch/ada", "/scratch/ada/.", "/scratch/ada/reviews"):
        raise Wrong(f"This copies into {folder or 'the home folder'}. It should copy into /scratch/ada.")
    return options, host


def _route_by_openssh(dry_run: DryRun, words: list[str]) -> dict[str, str]:
    """The settings with which the real scp would connect. Empty if this machine has no OpenSSH that can tell."""
    scp, ssh = (shutil.which(name, path="/usr/bin:/bin") for name in ("scp", "ssh"))
    if not (scp and ssh):
        return {}
    # Nothing connects: scp starts a fake in place of ssh, and `ssh -G` only prints its settings.
    fake = dry_run.program("connection", "exit 1")
    if not (started := dry_run.run(shlex.join([scp, "-S", str(fake), *words])).calls("connection")):
        return {}
    ran = dry_run.run(shlex.join([ssh, "-G", "-F/dev/null", "-oCanonicalizeHostname=no", *started[0].args]))
    if ran.status and re.search("command-line|-J", ran.stderr):
        raise Wrong(f"scp gives its options to ssh, which would refuse them. {ran.complaint}")
    route = dict(line.partition(" ")[::2] for line in ran.stdout.splitlines())
    if route and not re.search(r"(?im)^(-l$|user\b|-ouser\b)", "\n".join(started[0].args)):
        del route["user"]  # it is the name of whoever runs the check
    return route


def _route_from_options(options: list[tuple[str, str]], host: str) -> dict[str, str]:
    names = {"-J": "proxyjump", "-P": "port"}
    route = {names[option]: value for option, value in options if option in names}
    for setting in (re.fullmatch(r"(\w+)[= ]+(.*)", value) for option, value in options if option == "-o"):
        if setting:
            route.setdefault(setting[1].lower(), setting[2])
    user, _, name = host.rpartition("@")
    return {"user": user, "hostname": name.lower()} | route


def _judge_route(route: dict[str, str]) -> None:
    if route["hostname"] != _LOGIN:
        raise Wrong(f"This copies to the machine {route['hostname']}. The destination should be on {_LOGIN}.")
    if route.get("user") != "ada":
        user = route.get("user") or "the laptop's user"
        raise Wrong(f"This logs in to {_LOGIN} as {user}. Write ada@ in front of the host.")
    if route.get("port", "22") != "22":
        raise Wrong(f"This connects to port {route['port']}. Use the default port.")
    jump = route.get("proxyjump", "").removeprefix("ssh://").removesuffix(":22")
    if not jump and (proxy := route.get("proxycommand", "")):  # the older way to name a gateway
        if not (re.match(r"ssh .*(-W ?\S*%h\S*:|nc %h )(%p|22)", proxy) and (found := re.search(r"\S*gate\S*", proxy))):
            raise Wrong(f"The ProxyCommand {proxy!r} does not connect through the gateway. The option -J is simpler.")
        jump = f"ada@{found[0]}" if re.search(r"-l ?ada\b", proxy) else found[0]
    if not jump:
        raise Wrong("This connects directly to the login node, which the laptop cannot reach. Name the gateway.")
    if jump == _GATEWAY:
        raise Wrong("This logs in to the gateway with the laptop's user name. Write ada@ in front of the gateway too.")
    if jump != f"ada@{_GATEWAY}":
        raise Wrong(f"This connects through {jump}. It should connect through {_GATEWAY}, as the user ada.")


@exercise(
    "Check each partition in three columns: GRES, TIMELIMIT and STATE.",
    "A time with two fields means minutes:seconds.",
)
def partition(answer: Any, site: Site) -> None:
    name = text(answer, "a partition's name").strip().lower().rstrip("*")
    objections = {
        "cpu": "Its nodes are idle, but look at the GRES column: they have no GPUs.",
        "gpu-test": "Its limit of 15:00 is 15 minutes, not 15 hours, and the job needs 6 hours.",
        "gpu-new": "The job is allowed there, but would wait: those nodes are all either full or out of service.",
    }
    if name in objections:
        raise Wrong(f"You chose {name!r}. {objections[name]}")
    if name != "gpu-old":
        raise Wrong(f"{name!r} is not in the PARTITION column of the example.")


_VARIABLE_ADVICE = (
    "Check the variable's spelling, and put $ in front of it. Inside single quotes, bash does not replace a variable."
)


def _must_print(ran: Ran, value: str, what: str, advice: str = _VARIABLE_ADVICE) -> None:
    if value not in ran.stdout + ran.stderr:
        raise Wrong(f"In the check, {what} was {value}, but your script printed {short(ran.stdout)}. {advice}")


def _must_start(job: JobScript) -> None:
    """The next cell waits for the job."""
    for name in ("hold", "dependency", "test-only"):
        if job.script.find(name):
            raise Wrong(f"With --{name}, the job might never start. Remove that directive.")
    for name, example in (("nodelist", "NODE"), ("qos", "NAME")):
        if job.script.value(name) == example:
            raise Wrong(f"{example} in the table is not a real name. This job does not need --{name}, so remove it.")


@exercise(
    "Write the #SBATCH lines directly after the first line, and then the commands. The table above has the options.",
    "In the name of the log, Slurm replaces %j with the job id. In the commands, the job id is in a variable.",
    "`hostname` prints the node's name, and `echo` prints a variable.",
    points=2,
)
def hello_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=5) as job:
        if job.script.value("job-name") != "hello":
            raise Wrong(f"The job's name is {job.script.value('job-name') or 'not set'}. It should be hello.")
        _must_start(job)
        for program in ("scontrol", "squeue"):
            job.program(program, f"echo JobId={JOB_ID} NodeList={NODE}")
        (ran := job.submit()).must_succeed()
    if NODE in answer or JOB_ID in answer:
        raise Wrong(f"{NODE} and {JOB_ID} are only the check's examples. A real job has another node and another id.")
    # Python asks the kernel for the name, so it gets this machine's.
    if not ("python" in answer and socket.gethostname() in ran.stdout):
        advice = "Run `hostname` on a line of its own, or write $(hostname) inside double quotes."
        _must_print(ran, NODE, "the node's name", advice)
    _must_print(ran, JOB_ID, "the job id", "%j works only in directives." if "%j" in ran.stdout else _VARIABLE_ADVICE)


@exercise(
    "First subtract the reserved cores. Then divide the remaining cores by the node's GPUs.",
    "Slurm gives a job only whole cores. `//` divides and rounds down.",
    "Calculate the share of one GPU first, and then multiply it by the job's GPUs.",
)
def core_share(answer: Any, site: Site) -> None:
    round_down = "Round one GPU's share down. Otherwise the shares of all GPUs need more cores than the node has."
    cases = (
        ((48, 0, 4, 1), 12, "Divide the node's cores by the node's GPUs."),
        ((48, 0, 4, 3), 36, "Each of the job's GPUs has its own share."),
        ((64, 8, 8, 1), 7, "Jobs cannot use the reserved cores, so subtract them before you divide."),
        ((40, 2, 4, 1), 9, round_down),
        ((40, 2, 4, 2), 18, "Round one GPU's share down before you multiply."),
        ((128, 3, 6, 6), 120, "Round one GPU's share down before you multiply."),
    )
    for args, expected, advice in cases:
        got = call(answer, *args)
        if not isinstance(got, numbers.Real):
            raise Wrong(f"core_share{args} gave {short(got)}. It should return one number, as an int.")
        if got != expected:
            raise Wrong(f"core_share{args} gave {short(got)}, and should give {expected}. {advice}")
        if not isinstance(got, numbers.Integral):
            raise Wrong(
                f"core_share{args} gave the float {got}, and sbatch refuses --cpus-per-task={got}. "
                "Return an int. `/` always gives a float, but `//` gives an int."
            )


@exercise(
    "Start from your hello script. Add directives for the GPU, the cores, the memory and whole cores, from the table.",
    "Divide the node's cores and memory by its GPUs. Write the memory with a unit.",
    "Both things that you must print are in variables. The section about job scripts names the one for the folder.",
    points=3,
)
def gpu_script(answer: Any, site: Site) -> None:
    with JobScript(answer, site, most_minutes=10, one_gpu=True) as job:
        if job.script.value("hint") != "nomultithread" and job.script.value("threads-per-core") != "1":
            raise Wrong(
                "The script does not ask for whole cores, so some clusters would give it hardware threads instead. "
                "The directive is in the last row of the table."
            )
        _must_start(job)
        job.env[variable := site.node.visible_variable] = "GPU-5e1f"
        (ran := job.submit()).must_succeed()
    if re.search(rf"(?m)^\s*(export +)?{variable}=", answer) and "GPU-5e1f" not in ran.stdout:
        raise Wrong(f"Your script changes {variable}. Slurm sets it to the job's GPU, so only print it.")
    _must_print(ran, "GPU-5e1f", f"the job's GPU in {variable}")
    _must_print(ran, str(job.work), "the folder from which the job was submitted")


@exercise(
    r"Windows ends a line with the two bytes \r\n. Unix ends it with only \n.",
    r"The argument is bytes, so write the patterns as bytes too, such as b'\n'. Bytes have a `replace` method.",
)
def to_unix(answer: Any, site: Site) -> None:
    cases = (
        (b"a\r\nb\r\n", b"a\nb\n", r"Every \r\n should become one \n, the last one too."),
        (b"a\n\nb", b"a\n\nb", "A file that already has Unix line endings should not change."),
        (b"a \\\r\n  b \t\r\n\r\n", b"a \\\n  b \t\n\n", "Keep spaces and empty lines."),
        (b"a\nb\r\nc", b"a\nb\nc", "A file can have both kinds of line ending, and its last line may have none."),
        (b"printf '1\r2'\r\n", b"printf '1\r2'\n", r"A \r in the middle of a line is not a line ending."),
        (b"a\r\r\nb\r", b"a\r\nb\r", r"A \r that is not directly followed by \n must stay."),
        (b"# caf\xe9\r\n", b"# caf\xe9\n", "All other bytes must stay as they are."),
    )
    errors = {
        TypeError: "The content is bytes, so the patterns must be too: b'...'.",
        UnicodeError: "The content may be in any encoding. Work on the bytes, and do not decode them.",
        OSError: "The argument is the content of the file, not its name.",
    }
    for given, expected, advice in cases:
        got = call(answer, given, advice=errors)
        if not isinstance(got, bytes | bytearray):
            raise Wrong(f"to_unix returned {type(got).__name__}, and should return bytes.")
        if got != expected:
            if got == given:
                advice += " Bytes cannot be changed in place: `replace` returns new bytes."
            raise Wrong(f"to_unix({given!r}) gave {short(got)}, and should give {expected!r}. {advice}")
