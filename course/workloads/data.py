"""Read texts and labels: plain text, CSV, TSV, Excel, Parquet, JSON or JSON Lines, with or without gzip."""

import argparse
import csv
import gzip
import hashlib
import io
import json
import random
import re
import statistics
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from course.workloads.runs import Problem, Run, require

MAX_BYTES = 2 << 30  # of the texts to train on, and of an unpacked file
MAX_ROW, MAX_ARRAY = 10_000_000, 500_000_000  # characters
JSON, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab")
UNREAD = (".xls", ".ods", ".numbers", ".docx", ".pdf", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst")

Example = tuple[str, str]  # an input and its label
Record = tuple[str, Sequence[str], Sequence[Any]]  # a row's place in the file, the columns' names, and its cells
Records = Iterator[Record]


def add_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--data", type=Path, required=required, help="text, CSV, TSV, Excel, Parquet or JSON (Lines)")
    parser.add_argument("--text-column", help='its name, if not "text"; in a table with no header, its number from 1')
    parser.add_argument("--encoding", help="the file's, if it is not UTF-8: cp1252 or utf-16, say")


def as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, dict) and {"role", "content"} <= set(turn) for turn in value):
        value = "\n".join(f"{turn['role']}: {as_text(turn['content'])}" for turn in value)
    require(not isinstance(value, list | dict), "A cell has a list or an object, and should have one value or a chat.")
    text = value.decode() if isinstance(value, bytes) else "" if value is None else str(value)
    return text.encode(errors="replace").decode()  # JSON can hold half an emoji, and UTF-8 cannot


def rows(args: argparse.Namespace, *more: str, convert: Callable[[Any], str] = as_text) -> Iterator[list[str]]:
    """For every row of --data, its text and then its cells in the columns `more`."""
    path, wanted, place = args.data, tuple(map(_plain, (args.text_column or "text", *more))), ""
    packed, kind = path.suffix.lower() == ".gz", Path(path.name.lower().removesuffix(".gz")).suffix
    require(len(set(wanted)) == len(wanted), f"The column {wanted[0]!r} cannot be both the input and the answer.")
    require(path.is_file(), f"There is no file {path}. --data cannot be a folder or a pipe.")
    require(kind not in UNREAD, f"{path} is not in a format that can be read. Unpack it, or save it as CSV UTF-8.")
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            require(not packed or file.seek(MAX_BYTES + 1) <= MAX_BYTES, "It is over 2 GB when unpacked.")
            file.seek(0)
            text, has_columns = io.TextIOWrapper(file, args.encoding or "utf-8-sig"), bool(args.text_column or more)
            binary = {".parquet": _parquet, ".xlsx": _excel}.get(kind)
            for at_line, names, cells in binary(file, wanted) if binary else _text(text, kind, wanted, has_columns):
                place = f", {at_line}"
                yield [convert(cells[at]) if at < len(cells) else "" for at in _positions(tuple(names), wanted)]
                place = ""
    except UnicodeError:
        fix = "Save it as CSV UTF-8, or give its encoding, such as --encoding cp1252 (Excel's plain CSV) or utf-16"
        raise Problem(f"{path} is not {args.encoding or 'UTF-8'} text. {fix}.") from None
    except Exception as error:  # each library has errors of its own
        raise Problem(f"Cannot read {path}{place}: {error}") from None


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()


@lru_cache
def _positions(names: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    plain, listed = list(map(_plain, names)), ", ".join(name.strip()[:40] for name in names[:50])
    if "text" not in plain and "messages" not in wanted:
        plain = ["text" if name == "messages" else name for name in plain]
    for name in wanted:
        fix = "An option such as --text-column chooses another, by its name or, if there is no header, by its number"
        require(plain.count(name) == 1, f"One column must be named {name!r}. Its columns are: {listed}. {fix}.")
    return [plain.index(name) for name in wanted]


def _lines(file: io.TextIOWrapper) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW + 1), ""), 1):
        if "\0" in line:
            raise UnicodeError
        require(len(line) <= MAX_ROW, f"Line {number} is over {MAX_ROW:,} characters. Put one text on a line.")
        yield line


def _text(file: io.TextIOWrapper, kind: str, wanted: tuple[str, ...], has_columns: bool) -> Records:
    require(start := file.read(1 << 20).lstrip().partition("\n")[0], "It is empty.")
    if kind in JSON and start.startswith("["):
        file.seek(0)
        require(len(whole := file.read(MAX_ARRAY)) < MAX_ARRAY, "This JSON array is too long. Save it as JSON Lines.")
        items = ({"text": item} if isinstance(item, str) else item for item in json.loads(whole, parse_float=str))
        return (_members(f"item {number}", item) for number, item in enumerate(items, 1))
    lines = ((f"line {number}", line) for number, line in enumerate(_lines(file), 1))
    if kind in JSON or (kind not in TABLES and start.startswith('{"')):
        return (_members(place, line) for place, line in lines if line.strip())
    if kind in TABLES or has_columns or ("\t" in start and "text" in map(_plain, start.split("\t"))):
        return _delimited(file, wanted)
    return ((place, ["text"], [line.removesuffix("\n")]) for place, line in lines)


def _members(place: str, item: Any) -> Record:
    with suppress(ValueError):
        item = json.loads(item, parse_float=str) if isinstance(item, str) else item  # 1.10 stays as it is written
    if not isinstance(item, dict):
        raise Problem(f'Its {place} is not a JSON object, such as {{"text": "..."}}.')
    return place, list(item), list(item.values())


def _header(top: list[list[str]], wanted: tuple[str, ...]) -> tuple[int, list[str]]:
    """From a table's first rows: how many rows come before the data, and the columns' names."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in top]
    require(filled := [row for row, width in zip(top, widths, strict=True) if width], "Its first rows are empty.")
    numbers = [str(number + 1) for number in range(min(map(len, filled)))]
    if set(wanted) <= set(numbers) and not "".join(filled[0]).isdecimal():  # pandas writes a header of numbers
        print("The columns are given by number, so the first row is read as data.")
        return 0, numbers

    def is_header(at: int) -> bool:  # what is above it must be a title, and not data that would be lost
        below = statistics.median_high([len(row) for row in top[at + 1 :] if any(row)] or [2])
        title = at == 0 or widths[at - 1] == 0 or (max(widths[:at]) < widths[at] and below > 1)
        return title and wanted[0] in map(_plain, top[at])

    at, *others = [*filter(is_header, range(len(top)))] or [widths.index(max(widths))]
    require(widths[at] > 1 or all(widths[other] == 1 for other in others), "Two rows could be its header. Delete one.")
    _positions(tuple(top[at]), wanted)
    return at + 1, top[at]


def _delimited(file: io.TextIOWrapper, wanted: tuple[str, ...]) -> Records:
    csv.field_size_limit(MAX_ROW)
    tops = {mark: list(islice(csv.reader(_lines(file), delimiter=mark, skipinitialspace=True), 30)) for mark in "\t;|,"}
    # The separator is the one that splits the most rows. At a tie, it is the one that finds the column.
    mark = max(tops, key=lambda mark: sum(2 * (len(row) > 1) + (wanted[0] in map(_plain, row)) for row in tops[mark]))
    skip, names = _header(tops[mark], wanted)
    mark = mark if len(names) > 1 else "\x1f"  # in a table of one column, a spreadsheet may leave commas unquoted
    unquoted = mark in "\t\x1f" and _is_unquoted(islice(_lines(file), skip, None), mark, len(names))
    quoting: Any = csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL
    reader = csv.reader(_lines(file), delimiter=mark, quoting=quoting, skipinitialspace=mark in ";|,", strict=True)
    line, fix = 1, 'Put the cell in quotation marks, and write those inside it twice: "a ""good"" film, I think"'
    try:
        for index, cells in enumerate(reader):
            if index >= skip:
                if "".join(cells[len(names) :]).strip():
                    raise csv.Error(f"it has {len(cells)} cells, and the table has {len(names)} columns")
                if mark == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quotation mark seems to join several rows")
                yield f"line {line}", names, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Problem(f"Line {line} has a stray separator or quotation mark ({error}). {fix}.") from None


def _is_unquoted(lines: Iterable[str], mark: str, width: int) -> bool:
    """Many programs write tabs, or one column, and quote nothing. A quotation mark is then a part of its text."""
    stray = False
    for line in filter(str.strip, lines):
        if len(cells := line.removesuffix("\n").split(mark)) != width or (width == 1 and line.count('"') % 2):
            return False
        stray |= any(cell.startswith('"') and not re.fullmatch(r'("[^"]*")+', cell) for cell in cells)
    return stray


def _parquet(file: Any, wanted: tuple[str, ...]) -> Records:
    import pyarrow.parquet

    every = (table := pyarrow.parquet.ParquetFile(file)).schema_arrow.names
    names = [every[at] for at in _positions(tuple(every), wanted)]
    found = (row for batch in table.iter_batches(256, columns=names, use_threads=False) for row in batch.to_pylist())
    return (_members(f"row {number}", row) for number, row in enumerate(found, 1))


def _excel(file: Any, wanted: tuple[str, ...]) -> Records:
    import openpyxl.utils.escape

    def cells(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # some programs save a wrong size, which would hide rows
        return ([openpyxl.utils.escape.unescape(as_text(cell)) for cell in row] for row in sheet.values)

    unpacked = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
    require(unpacked <= MAX_BYTES, "It is over 2 GB when unpacked.")
    sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
    tops = {sheet: top for sheet in sheets if any(map(any, top := list(islice(cells(sheet), 30))))}
    named = [sheet for sheet, top in tops.items() if any(wanted[0] in map(_plain, row) for row in top)]
    require(len(fitting := named or list(tops)) == 1, f"One sheet, and no other, must have the column {wanted[0]!r}.")
    top = tops[fitting[0]]
    skip, names = _header([row + [""] * (max(map(len, top)) - len(row)) for row in top], wanted)
    return ((f"row {number}", names, row) for number, row in islice(enumerate(cells(fitting[0]), 1), skip, None))


def read(args: argparse.Namespace, *more: str, convert: Callable[[Any], str] = as_text) -> list[list[str]]:
    found, size, too_large = [], 0, f"{args.data} holds over 2 GB. Train on a part of it."
    require(not args.data.is_file() or args.data.stat().st_size <= MAX_BYTES, too_large)
    for row in rows(args, *more, convert=convert):
        require((size := size + sum(map(len, row)) + 1) <= MAX_BYTES, too_large)  # Parquet stores a repeat only once
        found.append(row)
    return found


def words(text: str) -> bytes:
    """The same for texts that differ only in letter case and spacing."""
    return hashlib.sha256(" ".join(found).encode()).digest() if (found := text.casefold().split()) else b""


def texts(args: argparse.Namespace, run: Run, key: Callable[[str], bytes] = words) -> list[list[str]]:
    """The texts to train a language model on, and those to hold out. The IMDb reviews have HTML's line breaks."""
    line_break = "<br />" if run.record["data"]["source"].startswith("IMDb reviews") else "\n"
    parts = split([(text, "") for (text,) in read(args)], args.held_out, args.seed, key)
    return [[text.replace(line_break, "\n") for text, _ in part] for part in parts]


def labelled(args: argparse.Namespace) -> list[Example]:
    """`Pos` and `pos ` are one label, and so are 1 and 1.0."""
    found, spellings = [], dict[str, str]()
    for text, cell in (every := read(args, args.label_column or "label")):
        if label := re.sub(r"^\+?(-?\d+)([.,]0+)?$", r"\1", cell.strip()):
            found.append((text, spellings.setdefault(label.casefold(), label)))
    say_left_out(len(every) - len(found), len(every), "have no label")
    return found


def split(examples: list[Example], held_out: int, seed: int, key: Any = words) -> list[list[Example]]:
    """Shuffled examples to train on, and at most a fifth to hold out.

    Duplicates are removed first, so that no held-out example is trained on. They keep their most common label.
    """
    copies = defaultdict(list)
    for example in examples:
        copies[key(example[0])].append(example)
    say_left_out(len(copies.pop(b"", [])), len(examples), "are empty or cannot be read")
    say_left_out(sum(len(same) - 1 for same in copies.values()), len(examples), "repeat an earlier one")
    votes = [(same[0][0], statistics.multimode(label for _, label in same)) for same in copies.values()]
    kept = [(first, labels[0]) for first, labels in votes if len(labels) == 1]
    say_left_out(len(votes) - len(kept), len(examples), "have two labels equally often")
    require(len(kept) > 1, f"The data has {len(kept)} different examples. Training and evaluation need one each.")
    random.Random(seed).shuffle(kept)
    held_out = max(1, min(held_out, len(kept) // 5))
    return [kept[held_out:], kept[:held_out]]


def say_left_out(count: int, total: int, why: str) -> None:
    if count:
        print(f"left out: {count:,} of {total:,} examples, which {why}")
