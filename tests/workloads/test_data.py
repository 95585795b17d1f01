import argparse
import csv
import gzip
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from course.assets import reviews
from course.workloads import data
from course.workloads.runs import Problem, Run

EXAMPLES = [('Bad; "really", bad', 0), ("Très bon", 1)]
CELLS = st.text(st.sampled_from('ab ,;\t|"\né\x85\u2028')).map(lambda text: text.strip(" "))


def options(path, text_column=None, label_column=None, encoding=None):
    return argparse.Namespace(data=path, text_column=text_column, label_column=label_column, encoding=encoding)


def read(path, text_column=None):
    return [text for (text,) in data.read(options(path, text_column))]


def labelled(*args, **kwargs):
    """With each label's place in the alphabet."""
    found = data.labelled(options(*args, **kwargs))
    labels = sorted({label.casefold() for _, label in found})
    return [(text, labels.index(label.casefold())) for text, label in found], labels


def saved(name, content, encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return Path(name)


@given(st.lists(st.text(), min_size=1), st.sampled_from(["\n", "\r\n", "\n\n"]), st.booleans(), st.booleans())
def test_json_lines_are_read_back_however_they_were_saved(rows, ending, mark, ascii):
    content = "\ufeff" * mark + ending.join(json.dumps({"Text": row}, ensure_ascii=ascii) for row in rows)
    assert read(saved("data.jsonl", content)) == rows


@given(
    st.lists(st.tuples(CELLS, CELLS)),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [["My reviews", ""], []]]),
)
def test_a_table_is_read_back_however_it_was_saved(rows, separator, ending, quoting, title):
    # Those bytes can also be rows of a file that quotes nothing.
    assume(separator != "\t" or not any("\n" in "".join(row) and "\t" in "".join(row) for row in rows))
    writer = csv.writer(content := io.StringIO(), delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([*title, ["Mood ", "TEXT"], *rows])
    found = data.rows(options(saved("data.csv", content.getvalue(), "utf-8-sig")), "mood")
    assert [(label, text) for text, label in found] == rows


@given(st.text(st.sampled_from('text,;\t"\n\r{}:1')), st.sampled_from(["a.csv", "a.txt", "a.jsonl"]))
def test_any_content_is_read_or_explained(content, name):
    try:
        found = read(saved(name, "text,label\n" * (name == "a.csv") + content))
    except Problem as error:
        assert name in str(error)
        assert isinstance(error.__context__, Problem)  # so the words are ours
    else:
        assert len(found) <= len(content.splitlines())


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.CSV", 'sep=;\r\ntext;label;\r\n"Bad; ""really"", bad";0,0;\r\n;;\r\nTrès bon;1,0;\r\n', "cp1252"),
        ("a.csv", 'label, text\rNEG, "Bad; ""really"", bad"\rpos , Très bon', None),
        ("a.txt", 'Text\tLabel\r\n"Bad; ""really"", bad"\tFALSE\r\nTrès bon\tTRUE\r\n', "utf-16"),
        ("a.tsv", 'text\tlabel\nBad; "really", bad\t-1\nTrès bon\t+1\n', None),
        ("a.txt", "".join(json.dumps({"text": text, "label": bool(n)}) + "\n" for text, n in EXAMPLES), None),
    ],
)
def test_labelled_files_as_people_save_them(name, content, encoding):
    assert labelled(saved(name, content, encoding or "utf-8"), encoding=encoding)[0] == EXAMPLES


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", 'text\r\n\r\n"one, two\tthree', ["text", "", '"one, two\tthree']),
        ("a.txt", "id\ttext\n1\tone\n", ["one"]),
        ("a.csv", 'text\none, two; three\n\n"a\nb"\n', ["one, two; three", "", "a\nb"]),
        ("a.tsv", 'text\tid\n"Great" it is not\t1\nnext\t2\n', ['"Great" it is not', "next"]),
        ("a.csv", "id,text\n1,a\n2,b\n3,phone; text; email\n4,d\n", ["a", "b", "phone; text; email", "d"]),
        ("a.csv", "text\na\nphone; text; email\nd\n", ["a", "phone; text; email", "d"]),
        ("a.csv", "Reviews, May\nid;text\n1;a, b\n", ["a, b"]),
        ("a.csv", "My reviews\n\ntext\na\n", ["a"]),
        ("a.csv", '"the\nid",text\n1,a\n', ["a"]),
        ("a.tsv", 'text\tid\n"a\t1\nb\t2\nmy 40"\t3\n"c"\t4\n', ['"a', "b", 'my 40"', '"c"']),
        ("a.tsv", 'id\ttext\n1\t"a\n2\t b\n', ['"a', " b"]),
        ("a.tsv", 'id\ttext\n1\t"a\n""b"""\n2\tc\n', ['a\n"b"', "c"]),
        ("a.json", '\n[{"text": "a"},\n {"Text": 1.10}, "c"]', ["a", "1.10", "c"]),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "Good?"}, {"role": "assistant", "content": "No."}]}',
            ["user: Good?\nassistant: No."],
        ),
        ("a.txt", "one<br />two", ["one<br />two"]),
        ("a.jsonl", '{"text": null}\n{"text": 1984}\n{"text": "\\ud83d!"}', ["", "1984", "?!"]),
        pytest.param("a.csv", f"text,id\n{'long ' * 100_000}.,1", ["long " * 100_000 + "."], id="long"),
    ],
)
def test_every_row_is_kept(name, content, expected):
    assert read(saved(name, content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a", "label": 1}\ntext,label', "line 2 is not a JSON object"),
        (
            "a.jsonl",
            '{"review": "a"}',
            "line 1: One column must be named .text.. Its columns are: review. An option such as --text-column",
        ),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "columns are: text, Text"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "a list or an object"),
        ("a.csv", "My title\nreview;stars\na;1", "columns are: review, stars"),
        ("a.csv", "kind,body\ntext,hello", "columns are: kind, body"),
        ("a.csv", "text,stars\na,1", "must be named 'label'"),
        ("a.csv", "text,Text,label\na,b,1", "must be named 'text'. Its columns are: text, Text, label"),
        ("a.csv", 'text,label\n"a\nb",1\nc, d,0', "Line 4 .*it has 3 cells"),
        ("a.csv", 'text,label\n"a,1\nb,0\n', "Line 2 has a stray"),
        ("a.csv", "text,label\né,1", "not UTF-8.*--encoding cp1252"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", "id,body\n1,a\n3,phone; text; email\n4,b; c\n", "columns are: id, body"),
        ("a.csv", "review\ngood\ntext\nbad\n", "columns are: review"),
        ("a.csv", "Text\n\ntext,label\na,1\n", "Two rows could be its header"),
        ("a.tsv", 'text\tlabel\n"a\t1\nb\nc\t0\nd"\t1\n', "Line 2 .*seems to join several rows"),
        ("a.json", '[{"text": "a", "label": 1}, 3, []]', "item 2 is not a JSON object"),
        ("a.json", '[{"text": "a", "label": 1}', "line 1 column 27"),
        ("a.xls", "PK", "save it as CSV"),
        ("a.xlsx", "PK", "not a zip file"),
        ("a.parquet", "PAR1", "Parquet file size"),
        ("a.csv.gz", "text,label", "Not a gzipped file"),
    ],
)
def test_a_bad_file_is_explained(name, content, message):
    with pytest.raises(Problem, match=message):
        labelled(saved(name, content, "cp1252"))


@given(st.lists(st.tuples(*[st.text('ab "', min_size=1).filter(str.strip)] * 2), min_size=1))
def test_a_tsv_that_quotes_nothing_has_a_row_for_each_line(rows):
    content = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows) + '"lone\t1\nx"y\t0\n'
    found = [tuple(row) for row in data.rows(options(saved("a.tsv", content)), "label")]
    assert found == [*rows, ('"lone', "1"), ('x"y', "0")]


@pytest.mark.parametrize(
    ("content", "text", "label", "expected"),
    [
        ('"0","7","Très, bon"\n"4","8","a"\n', "3", "1", [("Très, bon", "0"), ("a", "4")]),
        ("3,title,one\n1,title,two\n", "3", None, [("one", ""), ("two", "")]),
        ("a, b\t1\nc, d\t0\n", "1", "2", [("a, b", "1"), ("c, d", "0")]),
        ("a, b\nc\n", "1", None, [("a, b", ""), ("c", "")]),
        ("0,1\npos,a\n", "1", None, [("a", "")]),  # a header, as pandas writes it
        ("id,2024\n1,a\n", "2024", None, [("a", "")]),
    ],
)
def test_columns_are_chosen_by_number(content, text, label, expected):
    found = data.rows(options(saved("a.csv", content, "latin-1"), text, encoding="latin-1"), *filter(None, [label]))
    assert [(*row, "")[:2] for row in found] == expected


def test_a_column_number_that_the_table_lacks_is_refused():
    with pytest.raises(Problem, match="must be named '3'"):
        read(saved("a.csv", "a,b\n"), "3")


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save("a.xlsx")
    return Path("a.xlsx")


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    return Path("a.parquet")


def test_excel_parquet_and_gzip_give_the_same_examples():
    files = [
        workbook([["Read me"]], [["My reviews"], [], ["Text", "Label"], *EXAMPLES]),
        parquet(id=[1, 2], text=[text for text, _ in EXAMPLES], label=[0.0, 1.0]),
        saved("a.json", json.dumps([{"text": text, "label": label} for text, label in EXAMPLES])),
    ]
    for path in files:
        (packed := Path(f"{path}.GZ")).write_bytes(gzip.compress(path.read_bytes()))
        assert labelled(path) == labelled(packed) == (EXAMPLES, ["0", "1"])


def test_a_workbook_loses_no_row_to_a_wrong_size_or_a_second_sheet():
    with zipfile.ZipFile(workbook([["text"], ["a"], ["b"]])) as whole, zipfile.ZipFile("b.xlsx", "w") as wrong:
        for name in whole.namelist():
            wrong.writestr(name, re.sub(rb'<dimension ref="[\w:]+"', b'<dimension ref="A1:A2"', whole.read(name)))
    assert read(Path("b.xlsx")) == ["a", "b"]
    assert read(workbook([[1, "a"], [2]]), "2") == ["a", ""]
    with pytest.raises(Problem, match="One sheet, and no other"):
        read(workbook([["text"], ["a"]], [["text"], ["b"]]))


def test_a_python_without_a_formats_package_says_which(monkeypatch):
    for path, package in ((parquet(text=["a"]), "pyarrow"), (workbook([["text"]]), "openpyxl")):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(Problem, match=package):
            read(path)


def test_a_packed_file_that_is_cut_short_or_too_large_is_refused(monkeypatch):
    (path := Path("a.txt.gz")).write_bytes(gzip.compress(b"a film\n" * 1000))
    Path("cut.txt.gz").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(Problem, match="ended before the end"):
        read(Path("cut.txt.gz"))
    monkeypatch.setattr(data, "MAX_BYTES", 6999)
    for large in (path, workbook([["text"]])):
        with pytest.raises(Problem, match="when unpacked"):
            read(large)
    with pytest.raises(Problem, match="holds over"):
        read(parquet(text=["a film"] * 1000))


def test_the_commoner_label_of_a_repeated_text_wins_and_a_tie_is_left_out(capsys):
    path = saved("a.csv", "text,label\nGood,0\n" + "good,1\n" * 9 + "so-so,0\nso-so,1\nbad,0\n")
    train, held_out = data.split(data.labelled(options(path)), 1, seed=0)
    assert {*train, *held_out} == {("Good", "1"), ("bad", "0")}
    assert "left out: 1 of 13 examples, which have two labels equally often" in capsys.readouterr().out


def test_line_breaks_are_changed_only_in_the_fetched_reviews(monkeypatch):
    def from_hub(scratch):
        scratch.mkdir()
        return [("a<br />b", 0), ("c", 1)]

    def texts(path):
        args = argparse.Namespace(**vars(options(path)), held_out=1, seed=0, out=Path("runs"))
        return sorted(text for part in data.texts(args, Run("w", args)) for text in part)

    monkeypatch.setattr(reviews, "_from_hub", from_hub)
    reviews.download(path := Path("reviews.jsonl"), print)
    assert texts(path) == ["a\nb", "c"]
    assert texts(saved("mine.jsonl", path.read_text())) == ["a<br />b", "c"]


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr(data, "MAX_ROW", 10)
    with pytest.raises(Problem, match="Line 2 is over 10 characters"):
        read(saved("a.txt", "short\n" + "x" * 11))


def test_what_is_left_out_is_counted(capsys):
    path = saved("a.csv", "Review_Text,y\na,Yes\nb,no\nc,\n ,yes\nA ,YES\n")
    train, held_out = data.split(data.labelled(options(path, "review text", "y")), 1, seed=0)
    assert sorted(train + held_out) == [("a", "Yes"), ("b", "no")]
    assert capsys.readouterr().out.splitlines() == [
        "left out: 1 of 5 examples, which have no label",
        "left out: 1 of 4 examples, which are empty or cannot be read",
        "left out: 1 of 4 examples, which repeat an earlier one",
    ]


def test_no_held_out_text_is_also_trained_on():
    train, held_out = data.split([(str(n % 50), "") for n in range(500)], held_out=8, seed=1)
    assert (len(train), len(held_out), set(train) & set(held_out)) == (42, 8, set())
