import hashlib
from pathlib import Path

from course.authoring.answers import choice_cases, edited, short_header


def load_version(solution, site):
    return ["ml wordcount/2.0"], [
        ("module load wordcount", "default is not the newest"),
        ("module load wordcount 2.0", "unknown"),
        ("module show wordcount/2.0", "no wordcount"),
        ("!module load wordcount/2.0", "only in notebooks"),
    ]


def load_topwords(solution, site):
    return ["module purge; module load textkit topwords"], [
        ("module load topwords/2.1", "cannot be loaded"),
        ("module load textkit/2024 topwords", "topwords 1.4"),
        ("module load textkit/2025", "no such program"),
    ]


def resolve_conflict(solution, site):
    return ["module swap oldcount wordcount/2.0"], [
        ("module load wordcount/2.0", "Cannot load"),
        ("module purge; module load wordcount/2.0", "textkit/2024 is gone"),
        ("module --force purge; module load textkit/2024 wordcount/2.0", "Sticky"),
    ]


def modulefile(solution, site):
    other = (
        'local r = os.getenv("HOME") .. "/apps/greet/1.0/"\npushenv("GREET_HOME", r)\nprepend_path("PATH", r .. "bin")'
    )
    setting = 'setenv("PATH", root .. "/bin:" .. os.getenv("PATH"))'
    return [other], [
        (edited(solution, "prepend_path", "append_path"), "after the system's"),
        (edited(solution, "prepend_path", "setenv"), "replaces PATH"),
        (edited(solution, 'pathJoin(root, "bin")', '"$HOME/apps/greet/1.0/bin"'), "does not replace"),
        (edited(solution, '"PATH"', "PATH"), "Put quotes around the name"),
        (edited(solution, 'pathJoin(root, "bin")', "root"), "directly contains the program"),
        (edited(solution, 'pathJoin(root, "bin")', '"root/bin"'), "without quotes"),
        (edited(solution, 'pathJoin(root, "bin")', 'root + "/bin"'), "use pathJoin"),
        (edited(solution, 'setenv("GREET_HOME", root)', "export GREET_HOME=$root"), "is Lua code"),
        (edited(solution, 'setenv("GREET_HOME", root)', ""), "not set"),
        (
            edited(solution, 'prepend_path("PATH", pathJoin(root, "bin"))', setting),
            "unloading removes all of PATH",
        ),
        (edited(solution, '"GREET_HOME", root', '"GREET_HOME", "root"'), "GREET_HOME is 'root'"),
        (solution + "# a comment\n", "a comment starts with --"),
    ]


def is_intact(solution, site):
    def digest(path):
        return hashlib.sha256(Path(path).read_bytes())

    return [lambda path, published: digest(path).digest() == bytes.fromhex(published)], [
        (lambda path, published: digest(path).hexdigest() == published, "capitals"),
        (lambda path, published: published.strip().lower() in digest(path).hexdigest(), "equality"),
        (lambda path, published: hashlib.sha256(str(path).encode()).hexdigest() == published, "file's bytes"),
        (lambda path, published: True, "damaged"),
        (lambda path, published: digest(path).hexdigest()[:8] == published.strip().lower()[:8], "all 64"),
        (lambda path, published: digest(path).hexdigest(), "True or False"),
        (lambda path, published: hashlib.sha256(path.read_text("utf-8").encode()) == published, "as bytes"),
    ]


def report_script(solution, site):
    activate = "source envs/reviews/bin/activate"
    direct = 'ml purge; ml wordcount/2.0\nsrun "$SLURM_SUBMIT_DIR/envs/reviews/bin/python" report.py'
    reset = "module reset" if site.is_practice else 'module reset; module use "$COURSE_MODULES"'
    return [
        short_header(site, 5) + direct,
        edited(solution, "module purge", reset),
        edited(solution, " envs/", ' "$SLURM_SUBMIT_DIR"/envs/'),
        edited(solution, " envs/", " /home/ada/course/work/02_modules/envs/"),
    ], [
        (edited(solution, "module purge\n", ""), "Remove all inherited modules"),
        (edited(solution, "module purge", "module unload textkit/2024"), "inherited the module oldcount"),
        (edited(solution, "module purge", "module unload textkit oldcount"), "Remove all inherited modules"),
        (edited(edited(solution, activate, ""), "set -e", activate), "Activate the environment last"),
        (edited(solution, "source ", ""), "not a program"),
        (edited(solution, "source ", "python -m venv envs/reviews\nsource "), "already exists"),
        (edited(solution, "module purge", "module --force purge"), "Sticky"),
        (edited(solution, "/bin/bash", "/bin/sh"), "needs bash"),
        (edited(solution, " envs/", " ~/envs/"), "no / or ~"),
        (edited(solution, activate, "bash envs/reviews/bin/activate"), "own shell"),
        (edited(solution, "wordcount/2.0", "wordcount"), "needs wordcount/2.0"),
        (edited(solution, activate, "source activate reviews"), "No such file"),
    ]


def best_tool(solution, site):
    keys = list(solution)
    return choice_cases(solution, [(keys[0], "environment", "operating system"), (keys[1], "container", "tuned")])


def evidence(shown, root):
    assert "command not found" in shown["not-found"]
    assert "wordcount 1.0" in shown["does-not-last"]
    assert "command not found" in shown["does-not-last"]
    assert "Cannot load module" in shown["conflict"]
    assert "were not unloaded" in shown["submit-report"]
    assert "envs/reviews" in shown["submit-report"]
    assert "Words  : 15" in shown["submit-report"]
