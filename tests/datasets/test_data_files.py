"""Files as they are really saved, and the limits on them."""

import bz2
import csv
import datetime
import gzip
import io
import json
import re

import pytest
from data_kit import CONTAINERS, Heard, assistant, show, user, workbook, write

from rlhf_core.datasets.io import limits, text_files
from rlhf_core.errors import InputError

TEXTS = [("Café, or not?", 'It’s "open"; go.'), ("007", "NA"), ("None", " two\nlines"), ("1.50", "TRUE")]
ROWS = [{"prompt": prompt, "response": answer} for prompt, answer in TEXTS]
WANTED = [{"messages": [user(prompt), assistant(answer)]} for prompt, answer in TEXTS]


def table(delimiter=",", header=("prompt", "response"), rows=TEXTS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.jsonl": LINES,
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_text_is_never_retyped(tmp_path, container):
    assert show(write(tmp_path / f"a.{container}", ROWS)) == WANTED


def test_a_json_number_keeps_its_spelling(tmp_path):
    rows = show(write(tmp_path / "a.jsonl", '{"prompt": 1e3, "response": 1.50}'))
    assert rows == [{"messages": [user("1e3"), assistant("1.50")]}]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_with_windows_line_ends(tmp_path, name, encoding):
    assert show(write(tmp_path / name, CLEAN[name].replace("\n", "\r\n").encode(encoding))) == WANTED


SAVED = {
    "semicolons.csv": table(";"),
    "declared.csv": "sep=;\n" + table(";"),
    "tabs.csv": table("\t"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "header.csv": table(header=(" Prompt ", "RESPONSE")),
    "title.csv": "Prompt\nExported:,today\n,\n" + table(),
    "empty-rows.csv": "\n" + table(rows=[(), TEXTS[0], ("", ""), *TEXTS[1:], (" ",)]),
    "index.csv": table(header=("", "prompt", "response", ""), rows=[(n, *row, "") for n, row in enumerate(TEXTS)]),
    "joined.csv": table(rows=TEXTS[:2]) + "\ufeff" + table(rows=TEXTS[2:]),
    "old-mac.csv": table().replace("\n", "\r"),
    "spaced.csv": "prompt, response\n"
    + "".join(", ".join('"' + c.replace('"', '""') + '"' for c in r) + "\n" for r in TEXTS),
    "fenced.csv": "```csv\n" + table() + "```\n",
    "lines.json": LINES,
    "list.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n\ufeff") + "\x1a",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
    "title.xlsx": workbook(
        {
            "Notes": [["Read me"]],
            "Data": [["Our data"], [], [None, "Prompt ", "Response"], [], *((None, *r) for r in TEXTS)],
        }
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_as_people_save_them(tmp_path, name):
    assert show(write(tmp_path / name, SAVED[name])) == WANTED


def test_a_json_list_longer_than_the_read_buffer(tmp_path):
    rows = [{"text": f"{n} " + "é\n" * 500, "score": 0.25, "ok": True} for n in range(200)]
    assert show(write(tmp_path / "a.json", rows), "pretrain") == [{"text": row["text"]} for row in rows]


def test_messages_in_a_cell_as_pandas_writes_them(tmp_path):
    messages = [user("It's me"), assistant("Hello")]
    assert show(write(tmp_path / "a.csv", table(header=["messages"], rows=[[repr(messages)]]))) == [
        {"messages": messages}
    ]


def test_one_column_and_unquoted_tabs(tmp_path):
    rows = show(write(tmp_path / "a.csv", 'prompt\nWell, why?\n"Two\nlines"\n'), "prompts")
    assert rows == [{"prompt": [user("Well, why?")]}, {"prompt": [user("Two\nlines")]}]
    rows = show(write(tmp_path / "a.tsv", 'prompt\tresponse\n"Hi" is\t"a word\nb\tc\n'))
    assert [row["messages"] for row in rows] == [[user('"Hi" is'), assistant('"a word')], [user("b"), assistant("c")]]


def test_spaces_after_commas_are_text_unless_the_whole_table_has_them(tmp_path):
    rows = show(write(tmp_path / "a.csv", 'prompt, response\na, b\nc,"d, e"\n'))
    assert [row["messages"][1] for row in rows] == [assistant("b"), assistant("d, e")]
    rows = show(write(tmp_path / "a.csv", "prompt, response\na, b\nc,d\n"))
    assert [row["messages"][1] for row in rows] == [assistant(" b"), assistant("d")]


def test_a_last_row_of_totals_is_not_data(tmp_path):
    heard = Heard()
    assert show(write(tmp_path / "a.csv", table() + "Total,4\n"), heard=heard) == WANTED
    assert "line 7: a row of totals, which is not read" in heard.text
    assert len(show(write(tmp_path / "a.csv", table() + "Total,The whole amount\n"))) == len(WANTED) + 1
    assert len(show(write(tmp_path / "a.csv", table() + "Sum,4\nTwo and two?,4\n"))) == len(WANTED) + 2


def test_a_table_without_a_header(tmp_path):
    path = write(tmp_path / "a.csv", table(header=TEXTS[0], rows=TEXTS[1:]))
    with pytest.raises(InputError, match=r"columns found are: 'Café, or not\?'.*without a header row needs `header`"):
        show(path)
    assert show(path, header=["prompt", "response"]) == WANTED


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Почему небо голубое? Потому что воздух рассеивает синий свет сильнее, чем красный."),
        ("gb18030", "为什么天空是蓝色的？因为空气对蓝光的散射比对红光更强，所以我们看到的是蓝色。"),
        ("cp932", "空はなぜ青いのですか。空気が赤い光よりも青い光を強く散乱するからです。"),
    ],
)
def test_other_scripts_are_detected_with_a_warning(tmp_path, encoding, text):
    heard = Heard()
    rows = show(write(tmp_path / "a.txt", f"{text}\n".encode(encoding) * 8), "pretrain", heard)
    assert rows == [{"text": text}] * 8
    assert f"read as {encoding}" in heard.warnings[0]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Zażółć gęślą"),
        ("cp1250", "Děkuji, příteli"),
        ("cp1254", "Nasılsın"),
        ("cp1251", "Привет"),
    ],
)
def test_an_encoding_is_not_guessed_from_too_little(tmp_path, encoding, text):
    path = write(tmp_path / "a.csv", f"text\n{text}\n".encode(encoding))
    with pytest.raises(InputError, match=r"a\.csv, line 2: not UTF-8.*--encoding"):
        show(path, "pretrain")
    assert show(path, "pretrain", encoding=encoding) == [{"text": text}]


@pytest.mark.parametrize(
    "text", ["Il est à Paris. Voilà", "La città è Roma", "¿Cómo estás?", "É Lisboa", "5 µm ± 2 °C"]
)
@pytest.mark.parametrize("rows", [1, 200])
def test_western_text_is_not_taken_for_another_script(tmp_path, text, rows):
    path = write(tmp_path / "a.csv", b"text\n" + f"{text}\n".encode("cp1252") * rows)
    try:
        read = show(path, "pretrain")
    except InputError as error:
        assert "would be a guess" in str(error)
        read = show(path, "pretrain", encoding="cp1252")
    assert read == [{"text": text}] * rows


def test_a_named_encoding_is_used_unless_the_file_has_a_byte_order_mark(tmp_path):
    for saved in ("mac_roman", "utf-8-sig", "utf-16"):
        path = write(tmp_path / "a.csv", "text\nCafé\n".encode(saved))
        assert show(path, "pretrain", encoding="mac_roman") == [{"text": "Café"}]


@pytest.mark.parametrize("start", ["", "a", "aa", "\x1b[0m\x07"])
def test_utf8_is_recognised_wherever_the_detectors_sample_ends(tmp_path, monkeypatch, start):
    monkeypatch.setattr(text_files, "SAMPLE_BYTES", 60)
    for text in (start + "空" * 40, start + "a" * 58 + "é空"):
        assert show(write(tmp_path / "a.txt", text), "pretrain") == [{"text": text}]


def test_bzip2_at_any_level(tmp_path):
    assert show(write(tmp_path / "a.jsonl.bz2", bz2.compress(LINES.encode(), 1))) == WANTED


def test_cells_that_a_spreadsheet_typed_read_as_shown(tmp_path):
    cells = [7, 12, 0.1 + 0.2, 0.5, 1.5, True, datetime.datetime(2024, 1, 31)]
    content = workbook({"S": [["text"], *([cell] for cell in cells)]}, formats={"A2": "000", "A5": "0%", "A6": "0.00"})
    heard = Heard()
    rows = show(write(tmp_path / "a.xlsx", content), "pretrain", heard)
    assert [row["text"] for row in rows] == ["007", "12", "0.3", "50%", "1.50", "TRUE", "2024-01-31"]
    assert "A8" in heard.warnings[0]


def test_two_sheets_of_data_need_a_choice(tmp_path):
    path = write(tmp_path / "a.xlsx", workbook({"Old": [list(ROWS[0]), ("x", "y")], "New": [list(ROWS[0]), *TEXTS]}))
    with pytest.raises(InputError, match="the sheets 'Old', 'New' all hold data"):
        show(path)
    assert show(path, sheet="New") == WANTED


def test_the_splits_of_a_saved_dataset_stay_apart(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": ROWS[:3], "unseen": ROWS[3:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path / "d"
    )
    heard = Heard()
    assert show(tmp_path / "d", heard=heard) == show(tmp_path / "d" / "train") == WANTED[:3]
    assert "not reading the split unseen" in heard.text
    assert show(tmp_path / "d", split="unseen") == WANTED[3:]
    with pytest.raises(InputError, match="Its splits are: train, unseen"):
        show(tmp_path / "d", split="test")


REFUSED = {
    "syntax.jsonl": (LINES + '\n{"prompt": "x",\n', "line 6: not valid JSON"),
    "syntax.json": ('[\n{"prompt": "x", "response": "y"},\n{"prompt": x}\n]', "line 3: not valid JSON"),
    "comment.json": ("// rows\n[]", "line 1: not valid JSON (a comment)"),
    "comma.jsonl": ('{"prompt": "x", }', "a comma after the last field"),
    "short.json": (json.dumps(ROWS)[:-1], "the file ends before the list does"),
    "field.json": (
        '[\n{"prompt": "x",\n"response": "y"},\n{"prompt": "x", "response": null}]',
        "line 4 (row 2), field",
    ),
    "twice.jsonl": ('{"prompt": "x", "prompt": "y"}', "field `prompt`: is given twice"),
    "surrogate.jsonl": ('{"prompt": "\\ud83d", "response": "y"}', "field `prompt`: holds half of a character"),
    "mixed.jsonl": (LINES.encode() + b'{"prompt": "\xe9"}', "line 5: not valid UTF-8, though other lines are"),
    "comma.csv": (table() + "well, then,yes\n", "line 7: 3 cells under 2 column names"),
    "short.csv": (table() + "alone\n", "line 7, field `response`: has no value"),
    "quote.csv": (table() + 'x,"open\ny,z\n', "line 7: a quote is never closed"),
    "twice.csv": ("prompt,response,response\na,b,c\n", "2 columns are named 'response'"),
    "formula.xlsx": (workbook({"S": [list(ROWS[0]), ["x", "=A2"]]}), "row 2, field `response`: the formula '=A2'"),
    "short.xlsx": (workbook({"S": [list(ROWS[0])]})[:900], "not a readable xlsx workbook"),
    "old.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Save it as xlsx"),
    "short.parquet": (b"PAR1 and no more", "damaged or cut short"),
    "short.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "damaged or cut short"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "picture.png": (b"\x89PNG\r\n\x1a\n\0\0\0\r", "not a text file"),
    "notes.doc": ("Dear reader", "no known format"),
    "empty.jsonl": ("", "holds no rows"),
    "deep.jsonl": ('{"prompt": ' + "[" * 70 + "]" * 70 + "}", "nested deeper than the limit"),
    "deeper.json": ("[" * 100_000, "nested deeper than the limit"),
    "digits.jsonl": ('{"prompt": ' + "9" * 5000 + "}", "thousands of digits"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=re.escape(name) + ".*" + re.escape(message)):
        show(write(tmp_path / name, content))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", "text\n")])
def test_an_endless_row_is_refused(tmp_path, name, start):
    with pytest.raises(InputError, match="longer than the limit"):
        show(write(tmp_path / name, start + "x" * (limits.MAX_ROW_CHARACTERS + 1)), "pretrain")


@pytest.mark.parametrize("container", ["jsonl.gz", "xlsx", "parquet"])
def test_a_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch, container):
    monkeypatch.setattr(limits, "MIN_UNPACKED_LIMIT", 0)
    monkeypatch.setattr(limits, "MAX_EXPANSION", 5)
    path = write(tmp_path / f"a.{container}", [{"text": f"{n}" + "x" * 30_000} for n in range(40)])
    with pytest.raises(InputError, match="unpacks to more than"):
        show(path, "pretrain")
