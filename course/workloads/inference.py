"""The three ways to put texts to a trained model: as arguments, at a prompt, and in a file."""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from course.errors import CourseError
from course.workloads import data, runs, shards
from course.workloads.runs import between
from course.workloads.saved import SavedRun


def parser(description: str | None, batch: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="*", help="with neither this nor --data, each line of the input is a text")
    parser.add_argument("--run", default="latest", help="a job id, `latest`, or a run's folder")
    parser.add_argument("--runs", type=Path, default=os.environ.get("COURSE_RUNS"), help="default: $COURSE_RUNS")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each text")
    data.add_arguments(parser, required=False)
    parser.add_argument("--out", type=Path, help="the CSV file for the results of --data")
    parser.add_argument("--shard", type=between(0), help="which of the shards to do, from 0")
    parser.add_argument("--shards", type=between(1, shards.MAX_SHARDS), help="how many processes share the file")
    parser.add_argument("--batch", type=between(1, 65_536), default=batch, help="texts at a time")
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    args = parser.parse_intermixed_args(argv)
    if (args.data is None) != (args.out is None):
        parser.error("--data and --out go together")
    if (args.shard is None) != (args.shards is None) or (args.shards and not args.data):
        parser.error("--shard and --shards go together, and with --data")
    if args.data and (args.text or args.json):
        parser.error("--data goes with neither --json nor texts. Is there a path with a space that needs quotes?")
    args.shard, args.shards = args.shard or 0, args.shards or 1
    if args.shard >= args.shards:
        parser.error(f"shards are numbered from 0, so {args.shards} of them need --array=0-{args.shards - 1}")
    return args


def exit_status(work: Callable[[], object]) -> int:
    try:
        return runs.exit_status(work)
    except CourseError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def serve(
    args: argparse.Namespace,
    run: SavedRun,
    load: Callable[[], shards.Answer],
    columns: Sequence[str],
    show: Callable[..., str],
    settings: dict[str, Any],
) -> None:
    """`show` puts a text and its cells into words. `settings` are those that change the answers."""
    if args.data:
        return _answer_file(args, run, load, columns, settings)
    with redirect_stdout(sys.stderr):  # which leaves only answers on stdout
        print(f"model: {run.folder}")
        answer = load()
    given = [text.encode(errors="replace").decode() for text in args.text]
    groups = (given[at : at + args.batch] for at in range(0, len(given), args.batch)) if given else _typed()
    numbers = itertools.count(1)
    for group in groups:
        for text, cells in zip(group, answer(group, [next(numbers) for _ in group]), strict=True):
            print(json.dumps(dict(zip(columns, cells, strict=True))) if args.json else show(text, *cells), flush=True)


def _typed() -> Iterator[list[str]]:
    if person := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` its arrow keys)
        print("Type a text and press Enter. Ctrl-D ends.", file=sys.stderr)
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    with suppress(EOFError):
        while True:
            yield [input("> " if person else "")]
    if person:
        print()


def _answer_file(
    args: argparse.Namespace,
    run: SavedRun,
    load: Callable[[], shards.Answer],
    columns: Sequence[str],
    settings: dict[str, Any],
) -> None:
    def rows() -> Iterator[str]:
        if args.data.is_dir() and run.record.get("pixels"):
            return iter(sorted(str(path) for path in args.data.rglob("[!.]*") if path.is_file()))
        return (text for (text,) in data.rows(args))

    if args.out.suffix.lower() != ".csv":
        raise CourseError(f"The results are a CSV file, so --out should end in .csv, and is {args.out}.")
    if args.out.resolve().is_relative_to(args.data.resolve()) and args.data.is_dir():
        raise CourseError(f"--out must be outside {args.data}, or the results would be read as data.")
    # A first pass finds a bad row now, and not hours into the job.
    results = shards.Results(args.out, columns, sum(1 for _ in rows()), args.shards)
    results.begin(
        {
            "run": f"{run.folder.name}, of {run.record['started']}",
            "data": f"SHA-256 {runs.describe(args.data)['sha256']}",
            "text column": args.text_column,
            "encoding": args.encoding,
            **settings,
        }
    )
    print(f"model: {run.folder}")
    results.fill(args.shard, rows(), load, args.batch)
    if missing := results.merge():
        print(f"shard {args.shard} is done. {args.out} appears once these are too: {','.join(map(str, missing))}")
    else:
        print(f"{args.out} has all {results.rows:,} rows")
