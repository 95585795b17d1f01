import re
from pathlib import Path

from course.authoring.answers import choice_cases, edited
from course.software.image import NAME, WHEEL


def comes_from(solution, site):
    keys = list(solution)
    return choice_cases(solution, [(keys[1], "image", "uname -r"), (keys[3], "host", "ordinary files")])


def bind_command(solution, site):
    bind = "--bind data:/data:ro "
    bare = edited(solution, bind, "")
    return [
        "singularity -q exec --contain --mount type=bind,src=$PWD/data,dst=/data,ro $IMAGE wc -w /data/reviews.txt",
        f"SINGULARITY_BIND=/tmp,./data/:/data/:ro {bare}",
        edited(solution, "--bind ", "-B"),
        edited(solution, "--bind data", f'-ecB "{Path.cwd()}/data"'),
        edited(solution, " data:", " /users/me/course/work/03_containers/data:"),
    ], [
        (bare, "Nothing is bound"),
        (edited(solution, ":ro", ""), "read-only"),
        (edited(solution, "data:/data", "/data:data"), "comes first"),
        (edited(solution, "data:/data", "~/data:/data"), "host's $HOME/data"),
        (edited(bare, "wc", f"{bind}wc"), "before the image"),
        (edited(solution, "exec", "shell"), "waits for you"),
        (edited(solution, "--bind", "-v"), "is Docker's"),
        (edited(bare, "exec", f"{bind}exec"), "after the subcommand"),
        (edited(solution, "--bind", "--read-only --bind"), "no option --read-only"),
        (edited(solution, "--bind", "-bind"), "two dashes"),
        (edited(solution, ":ro", ":readonly"), "no mode 'readonly'"),
        (edited(solution, ":ro", " ro"), "as the image"),
        (edited(solution, "--bind", "--bind dta:/x --bind"), "has no 'dta'"),
        (f"sudo {solution}", "cannot use sudo"),
        (edited(solution, " wc", " true; wc"), "on the host"),
    ]


def add_package(solution, site):
    make, install = solution.strip().splitlines()
    start = make.partition(" python")[0]
    inside = "python3 -m venv extra --system-site-packages && . extra/bin/activate && pip install -f . reviewkit"
    return [
        f"{start} bash -c '{inside}'",
        f"{make} --without-pip\n{start} ./extra/bin/python -m pip install *.whl",
        f"{start.replace('exec', 'shell')} <<EOF\n{inside}\nEOF",
        solution.replace("exec", "exec -c -B .:/mnt").replace(" extra", " /mnt/extra").replace(WHEEL, f"/mnt/{WHEEL}"),
    ], [
        (edited(solution, "exec", "exec --contain"), "empty folder"),
        (f"{make}\nsource extra/bin/activate\n{edited(install, 'extra/bin/', '')}", "has no effect"),
        (edited(solution, "--no-index", "--noindex"), "no such option"),
        (edited(solution, "--no-index", "--user"), "With --user"),
        (edited(solution, "site-packages", "packages"), "venv has no option"),
        (edited(solution, " extra", " /opt/extra"), "no environment named extra"),
        (edited(solution, " --system-site-packages", ""), "hides the image's"),
        (f"{make.removeprefix(start)}\n{install}", "host's Python"),
        (f"{make}\n{install.removeprefix(start)}", "pip ran on the host"),
        (edited(solution, "extra/bin/pip", "pip"), "~/.local"),
        (edited(solution, WHEEL, "reviewkit"), "would not find"),
        (make, "never installed"),
        (f"{start.replace('exec', 'shell')}\n{solution.replace(start, '')}", "waits for you"),
    ]


def container_script(solution, site):
    *_, line = solution.splitlines()
    flag = re.search(r" exec (.*)--bind", line)[1]
    other = "--nv " if "--nv" not in flag else "--rocm "
    activated = "bash -c 'source extra/bin/activate; python -u ./count.py /data/reviews.txt'"
    wrong = [
        (edited(solution, "extra/bin/python", "python"), "no reviewkit"),
        (edited(solution, line, f". extra/bin/activate\n{edited(line, 'extra/bin/', '')}"), "has no effect"),
        (edited(solution, "count.py ", "count.py --bogus "), "should get count.py and then"),
        (edited(solution, f"exec {flag}", f"exec {other}"), "is not how"),
        (edited(solution, "--bind data:/data:ro ", ""), "Nothing is bound"),
        (edited(solution, "--bind data", "--contain --bind data"), "neither count.py nor extra"),
        (edited(solution, line, line.partition('"$IMAGE" ')[2]), "started no container"),
    ]
    if flag:
        wrong.append((edited(solution, f"exec {flag}", "exec "), "compute on the CPU"))
    if "module load" in solution:
        wrong.append((edited(solution, "module load", "# module load"), "has lost"))
    contained = edited(solution, "--bind data", '--contain --bind "$PWD" --pwd "$PWD" --bind data')
    return [edited(solution, line, f"srun {line.partition('extra/')[0]}{activated}"), contained], wrong


def definition(solution, site):
    other = (
        "# mine\nBootStrap : localimage\nfrom: ./base.sif\n%labels\n  Author me\n%environment\nTOP=5\nexport TOP\n"
        "%files\n*.whl /code/\ncount.py\n%post\ncd /code && python3 -m pip install *.whl && rm -r /code\n"
        '%runscript\n#!/bin/sh\n/usr/local/bin/python -u "/count.py" "$@"\n'
    )
    venv = edited(solution, "pip install", "python -m venv /opt/env\n/opt/env/bin/pip install")
    saved = edited(solution, "%environment\n    export TOP=5", "echo 'export TOP=5' >>$APPTAINER_ENVIRONMENT")
    return [other, edited(venv, "exec python", "exec /opt/env/bin/python"), saved], [
        (venv, "No module named"),
        (edited(solution, "%runscript\n", ""), "no %runscript"),
        (edited(solution, "exec python /opt/", "cd /opt && python "), "another folder"),
        (edited(solution, "base.sif", "images/base.sif"), "in the current folder"),
        (edited(solution, "%files\n", ""), "not a valid header line"),
        (edited(solution, f"/opt/{WHEEL}", "--find-links /srv reviewkit"), "cannot find reviewkit"),
        (edited(solution, "localimage", "docker"), "no registry"),
        (edited(solution, "%post", "%install"), "no section %install"),
        (edited(solution, f"{WHEEL} /opt/\n", ""), "there is no file /opt/reviewkit"),
        (edited(solution, f"/opt/{WHEEL}", "/opt/kit.whl").replace(".whl /opt/", ".whl /opt/kit.whl"), "keep it as"),
        (edited(solution, "/opt/", "/tmp/"), "hide the image's /tmp"),
        (edited(solution, "TOP=5", "TOP = 5"), "no spaces around"),
        (edited(solution, "/opt/count.py", "/root/count.py"), "`run` would fail"),
        (edited(solution, "python /opt/", "python "), "can't open file 'count.py'"),
        (edited(solution, "pip install", "apt-get install"), "command not found"),
        (edited(solution, "%post", "%help"), "never installs"),
        (edited(solution, '"$@"', "$@"), "in one piece"),
        (edited(solution, "%environment\n", ""), "TOP to be unset"),
        (edited(solution, "    count.py", "    counts.py"), "cannot copy"),
    ]


def docker_command(solution, site):
    mount = "--mount type=bind,source=$(pwd)/data,target=/data,readonly"
    return [
        f"docker container run -it --env=HF_TOKEN --gpus=all {mount} --rm trainer:1.0 python /opt/train.py",
        f"sudo -E {solution}",
        edited(solution, "$PWD", str(Path.cwd())),
        edited(solution, "trainer:1.0 python", "--shm-size 8g --entrypoint python trainer:1.0"),
        edited(solution, "python /opt/train.py", "bash -c 'python3 -u /opt/train.py'"),
    ], [
        (f"sudo {solution}", "sudo removes"),
        (edited(solution, "--gpus all", "--gpus 1"), "all of them"),
        (edited(solution, "--gpus all", "--gpus"), "not a valid value"),
        (edited(solution, "--gpus", "--gpu"), "no option --gpu"),
        (edited(solution, "--rm", "-rm"), "two dashes"),
        (edited(solution, '-v "$PWD/data":/data:ro', f"--mount {mount.partition(',')[2]}"), "type=bind"),
        (edited(solution, " run", " exec"), "no new container"),
        (edited(solution, "--gpus all", "--nv"), "is Apptainer's"),
        (edited(solution, "--gpus all ", ""), "no GPU"),
        (edited(solution, "$PWD/", ""), "empty volume"),
        (edited(solution, "HF_TOKEN", "HF_TOKEN=$HF_TOKEN"), "on the command line"),
        (edited(solution, "-e HF_TOKEN ", ""), "would not get"),
        (edited(solution, "--rm ", ""), "stopped container"),
    ]


def evidence(shown, root):
    outside, inside = (part.splitlines()[1:6] for part in shown["inside-outside"].split("\ncontainer", 1))
    assert [line in outside for line in inside] == [False, False, True, True, True]
    assert NAME in inside[0]
    assert re.search(r"as usual: +\[hello\]\s+--cleanenv: \[\]", shown["variables"])
    assert re.search(r"(?s)^3 .*reviews.txt'?: No such file", shown["missing"])
    assert re.search(r"before: draft.txt thesis.txt\s+after: draft.txt\s*$", shown["not-a-copy"])
    assert "27 /data/reviews.txt" in shown["bound"]
    assert "No module named 'reviewkit'" in shown["lacks-package"]
    assert "Read-only file system" in shown["lacks-package"]
    assert re.search(rf'job \d+ on node\d, with GPU \d\s+PRETTY_NAME="{NAME}"', shown["interactive"])
    for cell in ("on-top", "submit-count"):
        assert re.search(rf"Running on {NAME} with .*/extra/bin/python\s+3 film", shown[cell])
    counted = shown["build"].partition(f"Running on {NAME} with /usr/local/bin/python")[2]
    assert len(counted.split()) == 2 * 5
