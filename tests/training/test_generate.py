"""`rlhf generate`, with its job in this process."""

import json
from pathlib import Path

import pytest
from environment_kit import GAMES
from model_kit import save_model
from side_job_kit import side_jobs_on
from tokenizer_kit import TURN_END, tiny_tokenizer
from workspace_kit import LETTERS, write_rows

import rlhf_flows
from rlhf_core.config.data import Columns
from rlhf_core.datasets.parse.row_shapes import RowParser
from rlhf_core.datasets.rows import RawRow
from rlhf_core.errors import InputError, RunError
from rlhf_core.workspace.side_jobs import open_side_job

SMALL_BATCHES = {"precision": "fp32", "roles.sampler": {"engine": "builtin", "batch_size": 4}}
PROMPTS = [{"prompt": f"{number}:", "id": number, "wanted": "b"} for number in range(9)]


@pytest.fixture
def events(in_process):
    with side_jobs_on(in_process) as events:
        yield events


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    """A working folder that is no workspace."""
    folder = tmp_path / "plain"
    folder.mkdir()
    (folder / "model").symlink_to(trained / "models/sft")
    (folder / "letters.py").write_text(LETTERS)
    write_rows(folder / "in.jsonl", PROMPTS)
    monkeypatch.chdir(folder)
    return folder


def generate(file="in.jsonl", output="out.jsonl", model="model", settings=None, **options):
    options = {"max_new_tokens": 8, **options}
    return rlhf_flows.generate(model, file, output, settings=SMALL_BATCHES | (settings or {}), **options)


def rows_of(path="out.jsonl"):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def read_as(kind, row, **columns):
    (parsed,) = RowParser(kind, Columns(**columns)).parse(RawRow("", row))
    return [turn["content"] for turn in parsed.prompt], [[turn["content"] for turn in it] for it in parsed.answers]


def fail_after(rows):
    def listen(event):
        if event["kind"] == "advance" and "reward" in event["metrics"] and event["done"] >= rows:
            raise RunError("cut short")

    return listen


def test_rows_keep_their_fields_and_order_and_a_cut_run_ends_the_same(folder, in_process):
    options = {"samples": 2, "reward": "letters.py:wanted_letter"}
    with side_jobs_on(in_process):
        result = generate(output="whole.jsonl", **options)
    rows = rows_of("whole.jsonl")
    assert [{key: row[key] for key in PROMPTS[0]} for row in rows] == PROMPTS
    assert [row["scores"] for row in rows] == [[text.count("b") for text in row["responses"]] for row in rows]
    assert len({text for row in rows for text in row["responses"]}) > 5
    assert (result.rows, result.answers, result.reward) == (9, 18, sum(sum(row["scores"]) for row in rows) / 18)

    with side_jobs_on(in_process, fail_after(4)), pytest.raises(RunError, match="cut short"):
        generate(**options)
    assert not Path("out.jsonl").exists()
    (partial,) = folder.glob(".rlhf/jobs/*/work/*/responses.jsonl")
    with partial.open("a") as file:
        file.write('{"half a ro')

    # Another seed must not take over those rows, nor delete them.
    with side_jobs_on(in_process, fail_after(1)) as events, pytest.raises(RunError):
        generate(seed=7, **options)
    assert not any("Resuming" in event.get("text", "") for event in events)

    with side_jobs_on(in_process) as events:
        assert generate(**options).reward == result.reward
    assert "Resuming after row 4." in [event.get("text") for event in events]
    assert Path("out.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()
    assert not (folder / ".rlhf").exists()


def test_the_workspace_scores_with_its_reward_model_and_stays_as_it_was(root, events, tmp_path):
    def files():
        return {
            path: path.stat().st_mtime_ns for path in root.rglob("*") if path.is_file() and ".dvc" not in path.parts
        }

    write_rows(tmp_path / "in.jsonl", PROMPTS[:3])
    before = files()
    generate(tmp_path / "in.jsonl", tmp_path / "out.jsonl", "sft", workspace=root, samples=8)
    assert files() == before

    row = rows_of(tmp_path / "out.jsonl")[0]
    best = row["responses"][row["scores"].index(max(row["scores"]))]
    worst = row["responses"][row["scores"].index(min(row["scores"]))]
    assert best.count("a") > worst.count("a")
    assert read_as("prompts", row) == (["0:"], [])
    assert read_as("preference", row) == (["0:"], [[best], [worst]])
    assert read_as("sft", row) == (["0:"], [[best]])


def test_each_row_gets_the_reward_limit_and_environment_of_its_task(folder, events):
    template = (Path(__file__).parents[1] / "datasets/templates/drops_thought.jinja").read_text()
    tokenizer = tiny_tokenizer(template=template)
    tokenizer.eos_token = TURN_END
    save_model(folder / "chat", tokenizer=tokenizer)
    (folder / "games.py").write_text(GAMES)
    (folder / "fixed.py").write_text("def tokens(completion_ids):\n    return [len(ids) for ids in completion_ids]\n")
    tasks = {
        "short": {"prompts": "a.jsonl", "reward": "fixed.py:tokens", "max_new_tokens": 3},
        "game": {"prompts": "b.jsonl", "environment": "games.py:Down", "max_new_tokens": 5},
    }
    write_rows("in.jsonl", [{"prompt": "1:", "task": task} for task in ("game", "short", "other")])

    generate(model="chat", settings={"tasks": tasks, "ppo.max_new_tokens": 2}, max_new_tokens=None, temperature=0)
    game, short, other = rows_of()
    assert [turn["role"] for turn in game["responses"][0]] == ["assistant"]
    assert (game["scores"], short["scores"], "scores" in other) == ([0], [3], False)
    with pytest.raises(InputError, match="The settings have game, short"):
        generate(model="chat", settings={"tasks": tasks}, task="maths")


def test_every_shape_of_row_is_read_back_with_its_prompt_and_bad_rows_stay(folder, events):
    reference = [{"role": "user", "content": "3:"}, {"role": "assistant", "content": "theirs"}]
    rows = [{"text": "1:"}, {"question": "2:", "scores": [9]}, {"messages": reference}, {"prompt": " "}]
    write_rows("in.jsonl", [*rows, {"prompt": "x " * 5000}])
    with pytest.raises(InputError, match="line 4: the prompt is empty"):
        generate()
    assert not events
    assert not (folder / ".rlhf").exists()

    result = generate(settings={"data.bad_rows": "drop"})
    *good, empty, long = rows_of()
    for number, row in enumerate(good, 1):
        assert read_as("prompts", row) == ([f"{number}:"], [])
        assert read_as("sft", row, responses="responses") == ([f"{number}:"], [row["responses"]])
    assert read_as("sft", good[0]) == (["1:"], [good[0]["responses"]])
    assert not any("scores" in row for row in good)
    assert (result.unanswered, empty["responses"], long["responses"]) == (2, [], [])
    assert "positions" in long["error"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "./in.jsonl", "overwrite": True}, "is the input too"),
        ({"output": "letters.py"}, "exists. Name another file"),
        ({"output": "model"}, "not a plain file"),
        ({"output": "s3://bucket/out.jsonl"}, "has to be a local file"),
        ({"output": "out.parquet"}, "End its name with .jsonl"),
        ({"file": "missing.jsonl"}, "does not exist"),
        ({"samples": 0}, "samples is 0"),
        ({"samples": 2, "temperature": 0}, "samples must be 1"),
        ({"reward": lambda completions: []}, "A lambda has no name"),
    ],
)
def test_bad_input_is_refused_before_the_job_starts(folder, events, options, message):
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    with pytest.raises(InputError, match=message):
        generate(**options)
    assert not events
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before


def test_a_model_that_is_replaced_while_it_loads_writes_no_answers(folder, in_process):
    save_model(folder / "own")

    def replace_model(event):
        if event["kind"] == "phase" and event["name"].startswith("loading"):
            (folder / "own/rlhf.json").write_text("{}")

    with side_jobs_on(in_process, replace_model), pytest.raises(RunError, match="own has changed"):
        generate(model="own")
    assert not Path("out.jsonl").exists()


def test_two_jobs_cannot_write_one_output(folder):
    with open_side_job(folder, "generate", {"output": str(folder.resolve() / "out.jsonl")}):
        with pytest.raises(InputError, match="under way in another process"):
            generate()
        assert len(list(folder.glob(".rlhf/jobs/*"))) == 1
