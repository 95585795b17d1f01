"""Imitate the build and the run of a definition file in a dry run, with a folder in place of the image."""

import glob
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from course.authoring.dryrun import DryRun, Ran
from course.curriculum.exercises import Untouched, Wrong

_SECTIONS = ("files", "post", "environment", "runscript", "labels", "help", "test", "startscript", "arguments", "setup")
_KEYS = ("bootstrap", "from", "stage", "fingerprints", "registry", "namespace", "library")
_TOOLS = "bash sh basename cat chmod cp dirname env grep head id ls mkdir readlink rm touch uname wc"
_COVERED = ("tmp", "var/tmp", "home", "root")  # by the host's folders
_ABSOLUTE = re.compile(r"""(?m)((?:^|[\s=:<>(])["']?)/(?!/|dev/null)""")
# An empty file named reviewkit, beside a Python or on its PYTHONPATH, stands for the installed package.
_PYTHON = """[ "$1 $2" = "-m pip" ] && shift 2 && exec "${{0%/*}}/pip" "$@"
if [ "$1 $2" = "-m venv" ]; then
    shift 2
    for word; do case $word in --sys*) shares=1 ;; -*) ;; *) folder=$word ;; esac; done
    mkdir -p "${{folder:?}}/bin" && cp {bin}/p* "$folder/bin" && cd "$folder/bin" || exit
    [ -z "$shares" ] || touch shares
    echo "export PATH='$PWD':\\"\\$PATH\\"" >activate
    exit
fi
case $1 in -c|-V|--version) exit 0 ;; esac
while case $1 in -[uBsEIO]) ;; *) false ;; esac; do shift; done
[ -f "$1" ] || {{ echo "python: can't open file '$1'" >&2; exit 2; }}
[ -f "${{0%/*}}/shares" ] && PYTHONPATH=$PYTHONPATH:{bin}
IFS=:
for folder in "${{0%/*}}" $PYTHONPATH; do [ -f "$folder/reviewkit" ] && found=1; done
[ -n "$found" ] || {{ echo "python: No module named 'reviewkit'" >&2; exit 1; }}
script=$(cat "$1"); shift
exec {ran} "$script" "$@"
"""
_PIP = """while case $1 in -*) ;; *) false ;; esac; do shift; done
[ "$1" = install ] || exit 0
shift
place=${{0%/*}}
for word; do
    case $last:$word in
        -f:*|--find-links:*|*:--find-links=*) links=${{word#--find-links=}} ;;
        -t:*|--target:*|*:--target=*) place=${{word#--target=}} ;;
        *:--user) echo "pip: --user installs into a home folder, which the host's home hides" >&2; exit 1 ;;
        *.whl) [ -f "$word" ] || {{ echo "pip: there is no file $word" >&2; exit 1; }}; found=1
            case ${{word##*/}} in *-*-*-*-*) ;; *)
                echo "pip: $word is not a valid wheel filename. pip reads the name, so keep it as it was" >&2; exit 1 ;;
            esac ;;
        *:-*|*:pip) ;;
        *) named=$word ;;
    esac
    last=$word
done
if [ -n "$named" ]; then
    case $named in reviewkit*) ls "$links"/reviewkit-*.whl >/dev/null 2>&1 && found=1 named= ;; esac
    [ -z "$named" ] || {{ echo "pip: cannot find $named with no package index. Name the wheel's file" >&2; exit 1; }}
fi
[ -n "$found" ] || exit 0
mkdir -p "$place" && touch "$place/reviewkit" && exec {installed}
"""


def parse(source: str) -> tuple[dict[str, str], dict[str, str]]:
    """The header's keys and the sections, both by their names in lower case."""
    top, *rest = re.split(r"(?m)^[ \t]*%(\w+).*$", source)
    lines = [line for raw in top.splitlines() if (line := raw.partition("#")[0].strip())]
    if not lines and not rest:
        raise Untouched("The definition file is still empty.")
    header = {key.strip().lower(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if unknown := [line for line in lines if line.partition(":")[0].strip().lower() not in _KEYS]:
        raise Wrong(
            f"The line {unknown[0]!r} is not a valid header line. The header has `Bootstrap:` and `From:`. "
            "All other lines belong in a section, whose name begins with %."
        )
    sections: dict[str, str] = {}
    for name, body in zip(rest[::2], rest[1::2], strict=True):
        if name.lower() not in _SECTIONS:
            raise Wrong(f"There is no section %{name}. The usual ones are %{', %'.join(_SECTIONS[:4])}.")
        sections[name.lower()] = sections.get(name.lower(), "") + body
    return header, sections


class Image:
    """Absolute paths in the participant's code are moved under `root`, and it finds only the image's programs."""

    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run, self.root = dry_run, dry_run.root / "image"
        # A call of `ran` has the text of Python's script, and then its arguments. One of `installed` is pip's success.
        marks = {name: shlex.quote(str(dry_run.program(name, folder=dry_run.root))) for name in ("ran", "installed")}
        marks["bin"] = shlex.quote(str(self.root / "usr/local/bin"))
        for name in ("opt", "bin", "etc", "usr/bin", *_COVERED):
            (self.root / name).mkdir(parents=True)
        for name, code in (("python", _PYTHON), ("python3", _PYTHON), ("pip", _PIP), ("pip3", _PIP)):
            dry_run.program(name, code.format(**marks), self.root / "usr/local/bin")
        for name in _TOOLS.split():
            if found := shutil.which(name):
                for folder in ("bin", "usr/bin"):
                    # Not links, through which a chmod or a redirection would reach the machine's own programs.
                    dry_run.program(name, f'exec {shlex.quote(found)} "$@"', self.root / folder)

    def copy(self, section: str) -> None:
        for line in section.splitlines():
            if not (words := shlex.split(line, comments=True)):
                continue
            work = self._dry_run.work
            names = glob.glob(words[0], root_dir=work)  # noqa: PTH207, since Path.glob refuses "." and absolute paths
            found = (Path(os.path.normpath(work / name)) for name in names)
            sources = sorted(path for path in found if path.is_relative_to(work))
            if len(words) > 2 or not sources:
                raise Wrong(
                    f"%files cannot copy {line.strip()!r}. Each line names one file in the current folder, "
                    "and then its path in the image."
                )
            for source in sources:
                place = words[1] if words[1:] else source.name
                target = self.root / os.path.normpath(f"/{place}").lstrip("/")
                (target if place.endswith("/") else target.parent).mkdir(parents=True, exist_ok=True)
                if source.is_dir():
                    inside = target.is_dir() and source != work
                    shutil.copytree(source, target / source.name if inside else target, dirs_exist_ok=True)
                else:
                    shutil.copy(source, target)
        self._cover("tmp", "var/tmp")

    def post(self, section: str) -> Ran:
        saved = "export APPTAINER_ENVIRONMENT=/environment SINGULARITY_ENVIRONMENT=/environment; touch /environment"
        ran = self._run(f"set -e\n{saved}\ncd /\n{section}")
        self._cover(*_COVERED)
        return ran

    def run(self, sections: dict[str, str], *args: str) -> Ran:
        """From a folder that has none of the files of the build."""
        (self._dry_run.root / "elsewhere").mkdir(exist_ok=True)
        # Two shells, as in Apptainer, so that only what is exported reaches the runscript.
        script = self._dry_run.root / "runscript"
        script.write_text(self._moved(sections.get("runscript", "")), encoding="utf-8")
        environment = sections.get("environment", "") + "\n. /environment"
        return self._run(f'cd ../elsewhere\n{environment}\nexec bash ../runscript "$@"', *args)

    def _cover(self, *folders: str) -> None:
        for name in folders:
            shutil.rmtree(self.root / name, ignore_errors=True)
            (self.root / name).mkdir(parents=True)

    def _moved(self, code: str) -> str:
        return _ABSOLUTE.sub(lambda match: f"{match[1]}{self.root}/", code)

    def _run(self, code: str, *args: str) -> Ran:
        ran = self._dry_run.run(self._moved(f"PATH=/usr/local/bin:/usr/bin\n{code}"), *args)
        said = re.sub(r"(?m)^(\S*runscript: )?line \d+: ", "", ran.stderr.replace(str(self.root), ""))
        return replace(ran, stderr=said)
