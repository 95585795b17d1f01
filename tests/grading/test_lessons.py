"""A class over every lesson that there is."""

import ast
import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from course import sites
from course.lessons.verify import examples_of
from tests.grading.classes import Work, grade, hand_in, lost, without_sandbox
from tests.lessons.rendered import LESSONS, bound, evaluate

pytestmark = pytest.mark.slow
SITE = sites.load("practice")


def mistaken(lesson):
    """Wrong answers where they can be written down, and otherwise a function that is of no use. With the verdicts."""
    work, verdicts = Work(lesson.number), {}
    for id, exercise in lesson.exercises.items():
        solution = bound(id, SITE, solved=True)
        source = "lambda *args: 7"
        if not callable(solution):
            written = repr(examples_of(lesson)[exercise.answer](solution, SITE)[1][0][0])
            source = written if is_literal(written) else source
        work.answer(exercise.answer, f"{exercise.answer} = {source}")
        verdicts[id] = evaluate(id, eval(source), SITE)
    return work, verdicts


def is_literal(text):
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return False
    return True


def test_a_mixed_class_gets_what_check_would_say(tmp_path, packages):
    files, told = {}, {}
    for lesson in LESSONS:
        first = f"answer-{next(iter(lesson.exercises.values())).answer}"
        wrong, verdicts = mistaken(lesson)
        told |= verdicts
        files |= {
            f"good/{lesson.number}.ipynb": Work(lesson.number).add("import os; os._exit(1)", before=first),
            f"wrong/{lesson.number}.ipynb": wrong,
            f"idle/{lesson.number}.ipynb": Work(lesson.number, solved=False),
            f"torn/{lesson.number}.ipynb": bytes(Work(lesson.number))[:-200],
        }
    rows, said = grade(hand_in(tmp_path / "class", files), tmp_path / "out", "--timeout", 180, "--optional", "all")
    assert "bubblewrap; forked kernels" in said
    assert {id: row["points"] for id, row in rows["good"].items()} == {
        id: exercise.points for lesson in LESSONS for id, exercise in lesson.exercises.items()
    }, [row["message"] for row in rows["good"].values() if row["message"]]
    assert lost(rows["wrong"]) == {id: verdict.status for id, verdict in told.items()}
    assert rows["wrong"]["01.partition"]["message"] == told["01.partition"].message
    assert lost(rows["idle"]) == dict.fromkeys(told, "missing")
    assert {(row["status"], row["points"]) for row in rows["torn"].values()} == {("unreadable", None)}


def test_forked_and_cold_kernels_agree(tmp_path):
    dice = "import random, numpy, torch\nprint(random.random(), numpy.random.rand(), torch.rand(1), hash('a'))\n"
    unweighted = Work("07").cell("answer-accumulate")["source"].replace(" * len(x) / len(inputs)", "")
    work = Work("07").answer("accumulate", dice + unweighted).keep(lambda cell: cell["id"] != "toy")
    hand_in(tmp_path / "class", {"ada/07.ipynb": work})
    forked, _ = grade(tmp_path / "class", tmp_path / "forked")
    cold, said = grade(tmp_path / "class", tmp_path / "cold", "--cold")
    assert "bubblewrap; cold kernels" in said
    assert forked == cold
    assert lost(cold["ada"]) == {"07.accumulate": "failed"}
    pages = [(tmp_path / kind / "feedback/ada.html").read_text() for kind in ("forked", "cold")]
    assert pages[0] == pages[1]
    assert "tensor([0." in pages[0]


def test_a_check_whose_program_is_missing_is_ungraded_and_tried_again(tmp_path, packages, monkeypatch):
    hand_in(tmp_path / "class", {"ada/02.ipynb": Work("02")})
    with monkeypatch.context() as patch:
        patch.setenv("COURSE_HOME", str(tmp_path / "no Lmod"))
        rows, said = grade(tmp_path / "class", tmp_path / "out")
    assert (rows["ada"]["02.load_version"]["status"], rows["ada"]["02.load_version"]["points"]) == ("ungraded", None)
    assert rows["ada"]["02.is_intact"]["points"] == 1
    assert "Lmod" in said
    assert not lost(grade(tmp_path / "class", tmp_path / "out")[0]["ada"])


def test_without_torch_its_exercises_are_ungraded(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith("torch"):
            (packages / entry.name).symlink_to(entry)
    hand_in(tmp_path / "class", {"ada/07.ipynb": Work("07")})
    command = [tmp_path / "env/bin/python", "-m", "course", "grade", "class", "--out", "out", "--json"]
    env = without_sandbox(tmp_path / "tools")  # the links would lead nowhere in a sandbox
    rows = json.loads(subprocess.check_output([*command, "--allow-no-sandbox"], env=env))
    assert [row["status"] for row in rows] == ["passed", *["ungraded"] * (len(rows) - 1)]
