"""What `check` told a participant is what they are given, out of what was taught."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import tomli_w

from course import sites
from course.errors import CourseError
from course.grading import handin, notebook, profiles
from course.grading.notebook import CheckedFor, Origin
from course.grading.plan import Handout
from course.grading.syllabus import Options, Syllabus
from course.lessons.workspaces import init
from tests.grading.classes import Work, grade, hand_in, lost, sheet, totals, zipped
from tests.lessons.rendered import CURRICULUM, LESSONS, find_lesson
from tests.support import course

FIRST, SECOND = (
    "exercises/01_first_job.ipynb",
    "exercises/12_batch_notebooks.ipynb",
)  # 10 points, and 10 with 1 more optional
ROSTER = "Student,ID,Work (1)\nPoints Possible,,100\nada,1,\nbo,2,\n"


def dropped(name, files, site=None, account=None):
    """Hand in from a new workspace, and return the archive."""
    workspace = init(Path(f"workspace {len(os.listdir())}").resolve(), site, account).workspace  # noqa: PTH208
    (drop := Path("drop").resolve()).mkdir(exist_ok=True)
    hand_in(workspace.root, files)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(workspace.root)
        return handin.handin(name, drop)


def grades():
    return [row["Work (1)"] for row in sheet(Path("out/roster.csv"), "Student").values()][1:]


def test_a_stray_notebook_does_not_lower_the_class_and_the_lessons_are_stated_once():
    Path("roster.csv").write_text(ROSTER)
    assert dropped("ada", {FIRST: Work()}).notebooks == [FIRST]
    # An archive with no manifest, which has every lesson.
    everything = {f"exercises/{lesson.name}.ipynb": Work(lesson.number, solved=False) for lesson in LESSONS}
    hand_in(Path("drop"), {"bo.handin.zip": zipped(everything | {FIRST: Work()})})
    grade("drop", "out", "--roster", "roster.csv")
    assert grades() == ["100", "100"]

    hand_in(Path("drop"), {"bo.handin.zip": zipped(everything | {FIRST: Work(), SECOND: Work("12")})})
    done = course("grade", "drop", "--out", "out", "--roster", "roster.csv")
    assert (done.returncode, Path("out/roster.csv").exists()) == (2, False)
    assert "01 (2), 12 (1). Run again with your own list, as in --lessons" in done.stderr

    grade("drop", "out", "--lessons", "1,12", "--without", "12.gpu_hours", "--optional", "12.tunnel_command")
    assert len(grade("drop", "out", "--lesson", "12")[0]["bo"]) == 6  # for this run only
    _, said = grade("drop", "out", "--roster", "roster.csv")
    assert (grades(), "0 to run" in said) == (["50", "100"], True)
    assert "Lessons that count: 01, 12, without 12.gpu_hours" in said


def test_a_workspace_with_no_answers_is_no_hand_in():
    with pytest.raises(CourseError, match="no answers to hand in"):
        dropped("ada", {FIRST: Work(solved=False).add("print('just looking')")})


@pytest.mark.parametrize(
    ("work", "untouched"),
    [
        (Work(solved=False).edit("imports", outputs=[1]), True),
        (Work(solved=False).add("where['edit a job script'] = 'login'"), False),
        (Work(solved=False).edit("answer-partition", cell_type="markdown", source="partition = 'gpu'"), False),
    ],
)
def test_an_answer_anywhere_makes_a_notebook_worked_in(work, untouched):
    handout = Handout.of(find_lesson("01"), sites.load("practice", "training"))
    assert handout.is_untouched(notebook.read(bytes(work), CURRICULUM)[2]) == untouched


def test_a_pair_of_files_is_marked_by_the_best_of_each_exercise():
    old, new = Work(solved=False), Work(solved=False)
    for number, exercise in enumerate(find_lesson("01").exercises.values()):
        (old if number < 4 else new).answer(exercise.answer, Work().cell(f"answer-{exercise.answer}")["source"])
    dropped("ada", {FIRST: old, FIRST.replace(".ipynb", ".new.ipynb"): new.answer("partition", "partition = 'cpu'")})
    grade("drop", "out")
    assert totals(Path("out")) == {"ada": ("10", "10", "yes")}


def test_a_notebook_that_could_not_be_packed_has_no_marks_until_it_is_handed_in():
    dropped("ada", {FIRST: Work(), SECOND: bytes(Work("12"))[:-100]})
    rows, said = grade("drop", "out", "--lessons", "1,12", "--optional", "all")
    assert lost(rows["ada"]) == dict.fromkeys(find_lesson("12").exercises, "unreadable")
    assert (totals(Path("out")), "not valid JSON" in said) == ({"ada": ("10", "21", "no")}, True)
    workspace = hand_in(Path("workspace 0"), {SECOND: Work("12").answer("gpu_hours", "gpu_hours = ...")})
    assert course("handin", "--name", "ada", "--to", "../drop", cwd=workspace).returncode == 0
    grade("drop", "out")
    assert totals(Path("out")) == {"ada": ("20", "21", "yes")}


def test_three_machines_with_one_login_are_three_rows_until_the_instructor_says_whose_they_are():
    Path("roster.csv").write_text(f"{ROSTER}root,3,\n")
    for work in (Work(), Work().answer("partition", ""), Work().answer("gpu_script", "")):
        dropped("root", {FIRST: work})
    _, said = grade("drop", "out", "--lessons", "1", "--roster", "roster.csv")
    names = {total: name for name, (total, *_) in totals(Path("out")).items()}
    assert (set(names), grades(), "3 workspaces handed in as 'root'" in said) == ({"10", "9", "7"}, ["", "", ""], True)
    Path("out/changes.csv").write_text(f"participant,belongs_to\n{names['9']},Ada\n{names['7']},Bo\n")
    grade("drop", "out", "--roster", "roster.csv")
    assert grades() == ["90", "70", ""]
    assert len(list(Path("out/feedback").iterdir())) == 3


def test_work_is_marked_for_its_own_site_and_account_or_else_not_at_all():
    Path("roster.csv").write_text(f"{ROSTER}cy,3,\ndi,4,\n")
    # A centre's own profile, which has a packaged one's name and another partition.
    text = sites.locate("lumi").read_text().replace('\npartition = "small-g"', '\npartition = "dev-g"')
    Path("centre.toml").write_text(text)
    centre = str(Path("centre.toml").resolve())
    dropped("ada", {FIRST: Work(site="lumi", account="project_1")}, "lumi", "project_1")
    dropped("bo", {FIRST: Work(site="lumi", account="project_1")}, "lumi", "project_2")  # which `check` refused too
    dropped("cy", {FIRST: Work(site=centre, account="project_3")}, centre, "project_3")
    hand_in(Path("drop"), {"di.ipynb": Work(site="lumi", account="project_4")})
    rows, said = grade("drop", "out", "--lessons", "1", "--roster", "roster.csv")
    assert grades() == ["100", "50", "", ""]
    assert "billed to 'project_2'" in rows["bo"]["01.hello_script"]["message"]
    assert {row["status"] for name in ("cy", "di") for row in rows[name].values()} == {"ungraded"}
    assert "Run again with --site PROFILE --account project_3" in said
    _, said = grade("drop", "out", "--roster", "roster.csv", "--site", centre, "--account", "project_3")
    assert (grades(), "--account project_4" in said) == (["100", "50", "100", ""], True)
    grade("drop", "out", "--roster", "roster.csv", "--site", "lumi", "--account", "project_4")
    assert grades() == ["100", "50", "100", "100"]


def test_a_loose_notebooks_account_is_the_one_that_its_cells_name():
    origins = [notebook.read(bytes(Work(lesson.number, account="mine")), CURRICULUM)[1] for lesson in LESSONS]
    assert {origin.accounts for origin in origins} - {()} == {("mine",)}
    with pytest.raises(CourseError, match="--account mine"):
        profiles.judged_for(origins[0], [])
    assert profiles.judged_for(origins[0], [sites.load("practice", "mine")])[0].account == "mine"


@pytest.mark.parametrize("used", [("centre.toml", None, True), ("lumi", "a b", True), ("lumi", "a", False)])
def test_a_notebook_cannot_bring_a_profile_or_a_strange_account(used):
    Path("centre.toml").write_text(sites.locate("lumi").read_text())
    with pytest.raises(CourseError):
        profiles.judged_for(Origin("", CheckedFor(*used)), [])


def classroom(folder, **more):
    settings = {"format": 1, "source": "lumi", "python": "python", "cache": "cache", "account": "project_1"} | more
    files = {"class.toml": tomli_w.dumps(settings).encode(), "class-site.toml": sites.locate("lumi").read_bytes()}
    return hand_in(Path(folder).resolve(), files)


def test_the_class_is_found_above_its_drop_folder_or_by_its_module_and_never_in_the_drop_folder():
    root = classroom("project", lessons=["01", "05"], without=["05.pack"])
    classroom("project/drop", lessons=["13"])
    found = Syllabus.of(root / "drop", Path("out"), Options())
    assert (found.lessons, found.without, found.sites[0].account) == (("01", "05"), ("05.pack",), "project_1")
    assert Syllabus.of(Path("elsewhere"), Path("out"), Options()).lessons == ()
    os.environ["COURSE_CLASS"] = str(root)
    assert Syllabus.of(Path("elsewhere"), Path("out"), Options()).lessons == ("01", "05")
    found = Syllabus.of(root / "drop", Path("out"), Options(lessons="2", without="none"))
    assert (found.lessons, found.without) == (("02",), ())


def test_in_a_class_its_lessons_are_handed_in_and_the_participant_is_told_of_the_rest():
    root = classroom("project", lessons=["01", "05"])
    packed = dropped("ada", {FIRST: Work(), SECOND: Work("12")}, str(root / "class-site.toml"))
    assert packed.notebooks == [FIRST, "exercises/05_single_gpu.ipynb"]
    said = " ".join(packed.notes)
    assert ("does not mark lesson 12" in said, "Lesson 05 counts, and has no answers" in said) == (True, True)
    with zipfile.ZipFile(packed.path) as archive:
        stamp = json.loads(archive.read(FIRST))["metadata"]["course"]
    assert stamp["workspace"] == {"site": "lumi", "account": "project_1", "packaged": False}


def test_optional_exercises_count_only_once_they_are_named():
    def left_out(**options):
        (syllabus := Syllabus.of(Path("drop"), Path("out"), Options(**options))).remember(Path("out"))
        return set(syllabus.without)

    optional = {id for lesson in LESSONS for id in lesson.optional}
    assert left_out(without="01.where") == optional | {"01.where"}
    assert left_out(without="none", optional=min(optional)) == left_out() == optional - {min(optional)}
    assert left_out(optional="All") == left_out() == set()
