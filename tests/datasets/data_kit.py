"""What the tests of the data layer share."""

import csv
import functools
import gzip
import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizer_kit import tiny_tokenizer

from rlhf_core.config.data import Source
from rlhf_core.config.params import Params
from rlhf_core.datasets.preparation import prepare_data
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.datasets.preview import preview_lines
from rlhf_core.datasets.render.renderer import Renderer

CONTAINERS = ("jsonl", "json", "csv", "tsv", "xlsx", "parquet", "arrow", "jsonl.gz", "csv.gz")


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@functools.cache
def renderer(chat=False, **options):
    return Renderer(tiny_tokenizer(chat, **options))


@dataclass
class Heard:
    """Collects what the user would be told."""

    notes: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    def phase(self, name, total, unit):
        pass

    def advance(self, count):
        pass

    def note(self, text):
        self.notes.append(text)

    def warn(self, text):
        self.warnings.append(text)

    @property
    def text(self):
        return "\n".join(self.notes + self.warnings)


def write(path, content):
    """Bytes, text, or rows in the container that the suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = _encoded(content, path.name.removesuffix(".gz").rpartition(".")[2])
        content = gzip.compress(content) if path.suffix == ".gz" else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _encoded(rows, container):
    if container == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    if container == "json":
        return json.dumps(rows, indent=2).encode()
    out = io.BytesIO()
    if container == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), out)
    elif container == "arrow":
        table = pa.Table.from_pylist(rows)
        with pa.ipc.new_stream(out, table.schema) as writer:
            writer.write_table(table)
    else:
        cells = [[json.dumps(v) if isinstance(v, list | dict) else v for v in row.values()] for row in rows]
        if container == "xlsx":
            return workbook({"Sheet": [list(rows[0]), *cells]}, formulas=False)
        text = io.StringIO()
        csv.writer(text, delimiter="," if container == "csv" else "\t").writerows([list(rows[0]), *cells])
        return text.getvalue().encode()
    return out.getvalue()


def workbook(sheets, formulas=True, formats=()):
    book, out = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
        for cell in (cell for line in sheet.iter_rows() for cell in line):
            cell.number_format = dict(formats).get(cell.coordinate, cell.number_format)
            if cell.data_type == "f" and not formulas:
                cell.data_type = "s"
    book.save(out)
    return out.getvalue()


def show(path, kind="sft", heard=None, fields=False, **source):
    root = path.parent if isinstance(path, Path) else Path.cwd()
    lines = preview_lines(root, Source(kind=kind, path=str(path), **source), heard or Heard(), fields=fields)
    return [json.loads(line) for line in lines]


@dataclass
class Prepared:
    folder: Path
    summary: dict
    heard: Heard

    def records(self, kind, *splits):
        opened = [PreparedSplit(self.folder / kind, split) for split in splits or ("train", "held_out")]
        return [record for split in opened for record in split.take(range(len(split)))]

    def prompts(self, kind, *splits):
        return {record.prompt[-1]["content"] for record in self.records(kind, *splits)}

    def files(self, kind):
        return {path.name: path.read_bytes() for path in (self.folder / kind).iterdir()}


def prepare(root, files=(), using=None, out="out", tasks=None, **settings):
    """Write `files`, named from data/raw, and prepare the workspace."""
    for name, content in dict(files).items():
        write(root / "data" / "raw" / name, content)
    heard = Heard()
    params = Params(data=settings, tasks=tasks or {})
    summary = prepare_data(root, root / out, params.data, using or renderer(), heard, params.task_sources)
    return Prepared(root / out, summary, heard)


def demonstrations(count, start=0, topic="Question"):
    return [{"prompt": f"{topic} {n}", "completion": f" answer {n}"} for n in range(start, start + count)]


def pairs(count, start=0):
    return [
        {"prompt": f"Question {n}", "chosen": f" yes {n}", "rejected": f" no {n}"} for n in range(start, start + count)
    ]
