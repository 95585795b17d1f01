"""What the instructor has stated: the lessons that count, and the sites that the class worked at.

It comes from the options, else from an earlier run with the same `--out`, else from the class's shared folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from course import sites
from course.curriculum import Curriculum, given_folders
from course.errors import CourseError
from course.files import WORKSPACE_SETTINGS, is_own, write_atomic
from course.workspace import Workspace, chosen_site
from course.workspace.classroom import SETTINGS, Classroom, SiteHistory, listed

FORMAT = 1
REMEMBERED = "grading.toml"
SITES = ".sites.jsonl"


@dataclass(frozen=True)
class Options:
    site: str | None = None
    account: str | None = None
    lessons: str | None = None
    without: str | None = None
    only: Sequence[str] = ()  # lessons for this run, which are not remembered
    is_task: bool = False  # of a job array, which must use just the sites that the command has noted in `--out`
    lessons_from: Sequence[Path] | None = None
    optional: str | None = None  # the optional exercises that count


@dataclass(frozen=True)
class Syllabus:
    lessons: tuple[str, ...]  # their numbers; none if nobody has stated them
    without: tuple[str, ...]  # exercise ids, with the optional exercises that do not count
    stated_by: str
    sites: list[sites.Site]  # newest first
    to_remember: dict[str, list[str]]
    curriculum: Curriculum

    @classmethod
    def of(cls, source: Path, out: Path, options: Options) -> "Syllabus":
        classroom = _classroom(source, options.site)
        remembered = _remembered(out / REMEMBERED)
        if options.lessons_from is not None:
            remembered["lessons_from"] = [str(folder) for folder in given_folders(options.lessons_from)]
        workspace = Workspace.find()
        curriculum = Curriculum.of(workspace, classroom)
        if "lessons_from" in remembered:
            curriculum = replace(curriculum, folders=given_folders(list(map(Path, remembered["lessons_from"]))))
        curriculum.require_unique_numbers()
        for key, typed in (("lessons", options.lessons), ("without", options.without)):
            if typed is not None:
                remembered[key] = listed(typed)
        if options.optional is not None:
            every = options.optional.strip().lower() == "all"
            remembered["optional"] = ["all"] if every else list(map(curriculum.exercise_id, listed(options.optional)))
        if "lessons" in remembered:
            remembered["lessons"] = list(curriculum.numbers(remembered["lessons"]))
        if "without" in remembered:
            remembered["without"] = [curriculum.exercise_id(word) for word in remembered["without"]]

        lessons, stated_by = tuple(remembered.get("lessons", ())), str(out / REMEMBERED)
        if options.only:
            lessons, stated_by = curriculum.numbers(listed(",".join(options.only))), "--lesson"
        elif not lessons and classroom and classroom.lessons:
            lessons, stated_by = classroom.lessons, str(classroom.root / SETTINGS)
        elif not lessons and workspace and workspace.lessons:
            lessons, stated_by = workspace.lessons, str(workspace.root / WORKSPACE_SETTINGS)
        without = remembered.get("without", list(classroom.without) if classroom else [])
        if (counting := remembered.get("optional", [])) != ["all"]:
            optional = (id for lesson in curriculum.lessons for id in lesson.optional if id not in counting)
            without = list(dict.fromkeys([*without, *optional]))
        working, broken = curriculum.load(lessons)
        if working and not broken and all(id in without for lesson in working for id in lesson.exercises):
            raise CourseError(f"Every exercise of {', '.join(lessons)} is left out. Change --lessons or --without.")
        known = SiteHistory(out / SITES).read()
        if not options.is_task:
            known += _stated_sites(classroom, options)
        newest_first = {site.model_dump_json(): site for site in reversed(known)}
        return cls(lessons, tuple(without), stated_by, list(newest_first.values()), remembered, curriculum)

    def describe(self, counted: Sequence[str]) -> str:
        """For the instructor. `counted` has the lessons' numbers."""
        which = ", ".join(counted) or "none"
        if without := [id for id in self.without if id.partition(".")[0] in counted]:
            which += f", without {', '.join(without)}"
        if self.lessons:
            return f"Lessons that count: {which} (from {self.stated_by})."
        return f"Lessons that somebody worked in: {which}. To say which ones count, add --lessons."

    def remember(self, out: Path) -> None:
        if self.to_remember:
            settings = tomli_w.dumps({"format": FORMAT} | self.to_remember)
            write_atomic(out / REMEMBERED, f"# Written by `course grade`, from its options.\n{settings}")
        for site in reversed(self.sites):
            SiteHistory(out / SITES).add(site)


def _remembered(path: Path) -> dict[str, list[str]]:
    found = {}
    for key, words in sites.read_toml(path, FORMAT).items() if path.exists() else ():
        if key in ("lessons", "lessons_from", "without", "optional") and isinstance(words, list):
            found[key] = [str(word).lower() if key == "lessons" else str(word) for word in words]
        elif key != "format":
            raise CourseError(f'{path}: cannot use {key}. It may have lessons = ["01"] and without = ["01.where"].')
    return found


def _classroom(source: Path, site: str | None) -> Classroom | None:
    """The class of the given profile, the one whose folder holds the submissions, or this shell's."""
    if site and (found := Classroom.of(site)):
        return found
    for folder in source.resolve().parents:
        # Only our own, since participants can write in a drop folder.
        if (folder / SETTINGS).is_file() and is_own(folder / SETTINGS):
            return Classroom.open(folder)
    workspace = Workspace.find()
    return (workspace and workspace.classroom) or Classroom.loaded()


def _stated_sites(classroom: Classroom | None, options: Options) -> list[sites.Site]:
    """Oldest first."""
    found = [*classroom.history.read(), classroom.site] if classroom else []
    if classroom and not options.site:
        found.append(sites.with_account(classroom.site, options.account))
    elif options.site or options.account or Workspace.find():
        found.append(chosen_site(options.site, options.account)[1])
    return found
