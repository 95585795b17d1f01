"""The command lines of Apptainer 1.4 and Docker 28, so that a verdict is the same on a machine that has neither.

A dry run starts this file as a script in place of those programs. So it imports only the standard library.
"""

import csv
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

# NAME is a switch, and NAME=KIND takes a value. A short name comes first. The kinds are those of _VALUES.
_APPTAINER_MAIN = "build-config c,config= d,debug h,help nocolor q,quiet s,silent v,verbose version"
_APPTAINER = """add-caps= allow-setuid app= apply-cgroups= authfile= B,bind= blkio-weight=int blkio-weight-device=
e,cleanenv compat c,contain C,containall cpu-shares=int cpus= cpuset-cpus= cpuset-mems= cwd= disable-cache dns=
docker-host= docker-login docker-password= docker-username= drop-caps= env=pair env-file= f,fakeroot fusemount= h,help
H,home= hostname= ignore-fakeroot-command ignore-subuid ignore-userns i,ipc keep-privs memory= memory-reservation=
memory-swap= mount= n,net netns-path= network= network-args= no-eval no-home no-https nohttps no-init no-mount= no-nv
no-pid no-privs no-rocm no-umask nv nvccli oom-kill-disable o,overlay= passphrase pem-path= p,pid pids-limit=int pwd=
rocm S,scratch= security= sharens tmpdir= underlay unsquash u,userns uts W,workdir= w,writable writable-tmpfs"""
_DOCKER_MAIN = """config= c,context= D,debug h,help H,host= l,log-level= tls tlscacert= tlscert= tlskey= tlsverify
v,version"""
_DOCKER = """add-host=host annotation= a,attach=stream blkio-weight=int blkio-weight-device=rate cap-add= cap-drop=
cgroup-parent= cgroupns= cidfile= cpu-count=int cpu-percent=int cpu-period=int cpu-quota=int cpu-rt-period=int
cpu-rt-runtime=int c,cpu-shares=int cpus=decimal cpuset-cpus= cpuset-mems= d,detach detach-keys= device=
device-cgroup-rule=rule device-read-bps=rate device-read-iops=rate device-write-bps=rate device-write-iops=rate
disable-content-trust dns=address dns-opt= dns-option= dns-search= domainname= entrypoint= e,env=variable env-file=
expose= gpus=gpus group-add= health-cmd= health-interval=duration health-retries=int health-start-interval=duration
health-start-period=duration health-timeout=duration help h,hostname= init i,interactive io-maxbandwidth=size
io-maxiops=int ip= ip6= ipc= isolation= kernel-memory=size l,label= label-file= link= link-local-ip= log-driver=
log-opt= mac-address= m,memory=size memory-reservation=size memory-swap=swap memory-swappiness=int mount= name= net=
net-alias= network= network-alias= no-healthcheck oom-kill-disable oom-score-adj=int pid= pids-limit=int platform=
privileged p,publish= P,publish-all pull= q,quiet read-only restart= rm runtime= security-opt= shm-size=size
sig-proxy stop-signal= stop-timeout=int storage-opt= sysctl=pair tmpfs= t,tty ulimit=pair use-api-socket u,user=
userns= uts= v,volume= volume-driver= volumes-from= w,workdir="""
_VERBS = {
    "apptainer": {"exec": _APPTAINER, "run": f"{_APPTAINER} runscript-timeout=", "shell": f"{_APPTAINER} s,shell="},
    "docker": {"run": _DOCKER},
}
_TRUE, _FALSE = "1|t|T|true|True|TRUE", "0|f|F|false|False|FALSE"
_SIZE = r"(?i:\d+(\.\d*)? ?([kmgtp]i?)?b?)"
_GPU_FIELD = r"(count=)?(all|-?\d+)|(driver|device|capabilities|options)=.*"
_VALUES = {
    "": ".*",
    "int": r"-?\d+",
    "decimal": r"\d*\.?\d+",
    "size": _SIZE,
    "swap": f"-1|{_SIZE}",
    "pair": ".*=.*",
    "variable": "[^=].*",
    "gpus": ".+",
    "host": ".+[:=].+",
    "stream": "(?i:stdin|stdout|stderr)",
    "rule": r"[abc] (\d+|\*):(\d+|\*) [rwm]{1,3}",
    "address": r"\d+(\.\d+){3}|.*:.*",
    "rate": r"/dev/.*:\d.*",
    "duration": r"0|(\d*\.?\d+(ns|us|ms|s|m|h))+",
}
_MOUNT_FIELD = {
    "apptainer": r"type=bind|(source|src|destination|dst|target|image-src|id)=.+|(ro|readonly)(=.*)?",
    "docker": r"type=(bind|volume|tmpfs|image)|(source|src|destination|dst|target|consistency)=.+"
    rf"|(ro|readonly)(=({_TRUE}|{_FALSE}))?|(bind|volume|tmpfs|image)-.+",
}
_BIND_MODE = {
    "apptainer": "ro|rw|(image-src|id)=.+",
    "docker": "ro|rw|z|Z|nocopy|cached|delegated|consistent|r?(shared|slave|private)",
}


class Refused(Exception):
    """The real program would start no container."""


@dataclass
class Line:
    kind: str  # "apptainer" or "docker"
    verb: str = ""
    options: list[tuple[str, str]] = field(default_factory=list)  # by long name. A switch has the value ""
    image: str = ""
    command: list[str] = field(default_factory=list)

    def values(self, *names: str) -> list[str]:
        known = _table(_VERBS[self.kind].get(self.verb, ""))
        wanted = {known[name][0] for name in names if name in known}
        return [value for name, value in self.options if name in wanted]

    def binds(self) -> list[tuple[str, str, bool]]:
        """Source, target, and whether it is read-only."""
        found = []
        listed = [spec for value in self.values("--bind") for spec in value.split(",")]
        for spec in (*listed, *self.values("--volume")):
            source, target, *modes = spec.split(":") if ":" in spec else (spec, spec)
            modes = ",".join(modes).split(",") if modes else []
            if unknown := [mode for mode in modes if not re.fullmatch(_BIND_MODE[self.kind], mode)]:
                raise Refused(f"a bind has no mode {unknown[0]!r}. The usual modes are ro and rw.")
            found.append((source, target or source, "ro" in modes))
        for value in self.values("--mount"):
            if unknown := [part for part in _fields(value) if not re.fullmatch(_MOUNT_FIELD[self.kind], part)]:
                raise Refused(f"--mount cannot have the field {unknown[0]!r}.")
            keys = dict(part.partition("=")[::2] for part in _fields(value))
            source = keys.get("source") or keys.get("src", "")
            if not (target := keys.get("destination") or keys.get("dst") or keys.get("target", "")):
                raise Refused("--mount needs a target, which is the path in the container.")
            if self.kind == "docker" and "/" in source and keys.get("type") != "bind":
                raise Refused("--mount needs type=bind for a folder of the host.")
            flag = keys.get("ro", keys.get("readonly"))  # Apptainer ignores its value
            read_only = flag is not None and (self.kind == "apptainer" or not re.fullmatch(_FALSE, flag))
            found.append((source, target, read_only))
        return found


def _fields(value: str) -> list[str]:
    return next(csv.reader([value.replace("\n", " ")]), [])


def _table(text: str) -> dict[str, tuple[str, str | None]]:
    """For each spelling of an option: its long name, and the kind of its value, which is None for a switch."""
    table: dict[str, tuple[str, str | None]] = {}
    for entry in text.split():
        names, takes_value, kind = entry.partition("=")
        *letters, long = names.split(",")
        for spelling in (f"--{long}", *(f"-{letter}" for letter in letters)):
            table[spelling] = (f"--{long}", kind if takes_value else None)
    return table


def _take_options(words: list[str], text: str, why_unknown: Mapping[str, str]) -> list[tuple[str, str]]:
    """Remove the options from the front of `words`, by the rules of Go's pflag, which both programs use."""
    table, found = _table(text), []
    while words and words[0].startswith("-") and words[0] != "-":
        if (word := words.pop(0)) == "--":
            break
        rest = word
        while rest:
            name = rest.partition("=")[0] if word.startswith("--") else rest[:2]
            if name not in table:
                long = f"-{word}" in table
                why = f"Write -{word}, with two dashes." if long else why_unknown.get(name, "Check its spelling.")
                raise Refused(f"it has no option {word if long else name} in that place. {why}")
            (name, kind), rest = table[name], rest[len(name) :]
            if kind is None and not rest.startswith("="):
                found.append((name, ""))
                rest = rest and f"-{rest}"
                continue
            if not rest and not words:
                raise Refused(f"{name} needs a value.")
            value, rest = rest.removeprefix("=") if rest else words.pop(0), ""
            valid = re.fullmatch(f"{_TRUE}|{_FALSE}" if kind is None else _VALUES[kind], value, re.DOTALL)
            if not valid or (kind == "gpus" and not all(re.fullmatch(_GPU_FIELD, part) for part in _fields(value))):
                raise Refused(f"{value!r} is not a valid value for {name}.")
            if kind is not None or re.fullmatch(_TRUE, value):
                found.append((name, "" if kind is None else value))
    return found


def parse(program: str, args: list[str], env: Mapping[str, str]) -> Line:
    line, words = Line("docker" if program == "docker" else "apptainer"), list(args)
    docker = line.kind == "docker"
    own, other = (_DOCKER, _APPTAINER) if docker else (_APPTAINER, _DOCKER)
    too_early = dict.fromkeys(_table(own), f"Put it after the subcommand, such as `{'run' if docker else 'exec'}`.")
    _take_options(words, _DOCKER_MAIN if docker else _APPTAINER_MAIN, too_early)
    if docker and words[:1] == ["container"]:
        del words[0]
    line.verb = words.pop(0) if words else ""
    if line.verb not in _VERBS[line.kind]:
        return line
    foreign = dict.fromkeys(_table(other), "That option is Apptainer's." if docker else "That option is Docker's.")
    line.options = _take_options(words, _VERBS[line.kind][line.verb], foreign)
    if line.values("--help"):
        raise Refused("with --help it only prints its help.")
    for prefix in () if docker else ("APPTAINER", "SINGULARITY"):
        line.options += [("--bind", value) for name in ("BIND", "BINDPATH") if (value := env.get(f"{prefix}_{name}"))]
        switches = ("nv", "rocm", "contain", "containall")
        line.options += [(f"--{x}", "") for x in switches if re.fullmatch(_TRUE, env.get(f"{prefix}_{x.upper()}", ""))]
    line.image, *line.command = words or [""]
    line.binds()
    return line


def _environment(line: Line, path: str) -> dict[str, str]:
    """The variables in the container. Neither program passes the caller's PATH in."""
    if line.kind == "docker":
        env, given = {}, []
        for name in line.values("--env-file"):
            given += Path(name).read_text(encoding="utf-8").splitlines()
        for name, has_value, value in (entry.partition("=") for entry in given + line.values("--env")):
            if name and (has_value or name in os.environ):
                env[name] = value if has_value else os.environ[name]
        return env | {"PATH": path}
    env = dict(os.environ) | {"PATH": path}
    env |= {found[1]: value for name, value in os.environ.items() if (found := re.match(r"[A-Z]+ENV_(.+)", name))}
    env |= dict(
        pair.partition("=")[::2] for value in line.values("--env") for pair in _fields(value) if pair[:1] != "="
    )
    if "PREPEND_PATH" in env:
        env["PATH"] = f"{env['PREPEND_PATH']}:{env['PATH']}"
    return env


def _start(path: str, program: str, *args: str) -> None:
    """Run the container's command on the host, with IN_CONTAINER to say which container it is in."""
    line = parse(program, list(args), os.environ)
    env = _environment(line, path) | {"IN_CONTAINER": json.dumps(vars(line))}
    command = ["bash"] if line.verb == "shell" else line.values("--entrypoint")[-1:] + line.command
    if not command or command[0].startswith("-"):
        return
    words = [(line.values("--pwd", "--cwd") or ["."])[-1], *command]
    # There are no mounts here, so a second name for the current folder is replaced with its first.
    for source, target, _ in line.binds():
        if str(Path(source).resolve()) == (here := str(Path.cwd())) and target.rstrip("/") not in ("", here):
            pattern = rf"(?<![\w/.-]){re.escape(target.rstrip('/'))}(?![\w.-])"
            words = [re.sub(pattern, here.replace("\\", r"\\"), word) for word in words]
    folder, name, *rest = words
    if Path(folder).is_dir():
        os.chdir(folder)
    name = re.sub(r"^(/usr(/local)?)?/bin/", "", name)
    try:
        os.execvpe(name, [name, *rest], env)
    except OSError:
        sys.exit(f"{program}: the container has no program {command[0]}")


if __name__ == "__main__":
    try:
        _start(*sys.argv[1:])
    except (Refused, OSError) as error:
        sys.exit(f"{sys.argv[2]}: {error}")
