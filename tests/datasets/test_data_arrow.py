"""What Parquet and Arrow add to rows, and files of theirs that decode to far more than their size."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_kit import assistant, show, user, write

from rlhf_core.datasets.io.arrow_sizes import value_sizes
from rlhf_core.errors import InputError

MEBIBYTE = pa.array(["x" * 2**20])
REPEATED = pa.DictionaryArray.from_arrays(np.zeros(1000, np.int32), MEBIBYTE)


def tool_row(name, arguments):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in arguments}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [user("Go."), assistant("") | {"tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def save(path, columns, **options):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, compression="zstd", store_schema=False, **options)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize("container", ["parquet", "arrow"])
def test_tools_do_not_gain_each_others_keys(tmp_path, container):
    rows = [tool_row("paint", {"colour": "green"}), tool_row("ring", {"bell": "front"})]
    assert show(write(tmp_path / f"a.{container}", rows)) == rows


def test_arguments_that_are_stored_as_a_map(tmp_path):
    call = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.string())})
    turn = pa.struct({"role": pa.string(), "content": pa.string(), "function_call": call})
    turns = [user("Go."), assistant("") | {"function_call": {"name": "paint", "arguments": [("colour", "green")]}}]
    path = save(tmp_path / "a.parquet", {"messages": pa.array([turns], pa.list_(turn))})
    assert show(path) == [{"messages": tool_row("paint", {"colour": "green"})["messages"]}]


def test_a_null_that_was_written_as_json_stays(tmp_path):
    row = tool_row("paint", {"colour": None})
    texts = pa.array([json.dumps(message) for message in row["messages"]], pa.json_())
    path = save(tmp_path / "a.arrow", {"messages": pa.ListArray.from_arrays([0, 2], texts)})
    assert show(path) == [{"messages": row["messages"]}]


@pytest.mark.parametrize(
    ("container", "column"),
    [
        ("parquet", REPEATED),
        ("parquet", pa.ListArray.from_arrays([0, 1000], REPEATED)),
        ("parquet", pa.StructArray.from_arrays([REPEATED], ["inner"])),
        ("arrow", REPEATED),
        ("arrow", pa.RunEndEncodedArray.from_arrays([1000], MEBIBYTE)),
        ("arrow", pa.ListViewArray.from_arrays([0] * 1000, [1] * 1000, MEBIBYTE)),
        ("arrow", pa.LargeListArray.from_arrays([0, 10**9], pa.RunEndEncodedArray.from_arrays([10**9], [7]))),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value.type)[:12],
)
def test_a_column_that_expands_is_refused_before_any_row(tmp_path, container, column):
    path = save(tmp_path / f"a.{container}", {"prompt": pa.nulls(len(column)), "other": column})
    assert path.stat().st_size < 2**21
    with pytest.raises(InputError, match="unpacks to more than 256 MiB"):
        show(path, "prompts")


@pytest.mark.parametrize(
    "options", [{"row_group_size": 2}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}]
)
def test_repeated_text_within_the_limit_is_read(tmp_path, options):
    path = save(tmp_path / "a.parquet", {"prompt": ["Same"] * 5}, **options)
    assert show(path, "prompts") == [{"prompt": [user("Same")]}] * 5


@pytest.mark.parametrize(
    ("array", "sizes"),
    [
        (pa.array(["a", None, "ccc"], pa.string_view()), [8, 11]),
        (pa.array(["a", None, "ccc"]).dictionary_encode(), [8, 11]),
        (pa.array([["a"], None, ["bb", "c"]]), [8, 27]),
        (pa.array([["a"], ["bb"], ["ccc"]], pa.list_(pa.string(), 1)), [18, 19]),
        (pa.array([[("a", 1)], [], [("bb", 2)]], pa.map_(pa.string(), pa.int8())), [8, 26]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "bb"]), [9, 10]),
    ],
    ids=lambda value: str(getattr(value, "type", ""))[:12],
)
def test_a_value_counts_its_text_and_eight_bytes(array, sizes):
    assert value_sizes(array[1:], lambda size: None).tolist() == sizes
