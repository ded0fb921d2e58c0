"""Time the next pair and `rlhf feedback status` with 100,000 judgements: `python benchmarks/many_judgements.py`."""

import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx

import rlhf_flows
from rlhf_core.feedback.index import FILE
from rlhf_core.feedback.questions import Question, QuestionBatch, next_batch_file, write_batch
from rlhf_core.storage.journal import workspace_lock
from rlhf_core.storage.lineage import record_id

JUDGEMENTS, PAIRS, LABELLERS = 100_000, 200, 20
#: Makes each answer about 500 characters long.
WORDS = " and so on" * 50


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def write_judgements(file: Path) -> None:
    """One pair in ten is judged twice."""
    chance = random.Random(0)
    with file.open("w") as rows:
        for number in range(JUDGEMENTS):
            pair = number - (number % 10 == 1)
            row = {"prompt": f"Question {pair}?", "answer_a": f"Yes{WORDS}", "answer_b": f"No{WORDS}"}
            print(
                json.dumps(row | {"winner": chance.choice("ab"), "labeller": f"program-{number % LABELLERS}"}),
                file=rows,
            )


def write_pairs(root: Path, numbers: range) -> None:
    """Store the pairs with these numbers, in batches of the SFT model's."""
    (model := root / "models/sft").mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text("{}")
    (model / "rlhf.json").write_text('{"format": 1}')
    same = {"answers": (f"Yes{WORDS}", f"No{WORDS}"), "finished": (True, True), "rewards": None, "purpose": "random"}
    for start in range(0, len(numbers), PAIRS):
        prompts = [f"Question {number}?" for number in numbers[start : start + PAIRS] if number % 10 != 1]
        questions = [Question(prompt=[{"role": "user", "content": text}], model="", **same) for text in prompts]
        write_batch(
            root / next_batch_file(root), QuestionBatch(model=record_id(model), size=PAIRS, questions=questions)
        )


def time_the_page(root: Path) -> list[float]:
    """Judge a whole batch. Returns the seconds from each choice to the next pair."""
    with subprocess.Popen(["rlhf", "label", "--port", "0"], cwd=root, stdout=subprocess.PIPE, text=True) as server:
        try:
            base, token = server.stdout.readline().split()[-1].split("?")
            with httpx.Client(base_url=base, timeout=60) as client:
                person, seconds = {"labeller": "program-0"}, []
                reply = client.post(f"api/next?{token}", json=person)
                while pair := reply.raise_for_status().json()["pair"]:
                    reply = client.post(f"api/choose?{token}", json=person | {"pair": pair["id"], "choice": "left"})
                    seconds.append(reply.elapsed.total_seconds())
                return seconds
        finally:
            server.kill()


def main(folder: Path) -> None:
    root = rlhf_flows.init(folder / "workspace", blank=True)

    def feedback(*arguments: str) -> float:
        return timed(
            lambda: subprocess.run(["rlhf", "feedback", *arguments], cwd=root, check=True, capture_output=True)
        )

    print(f"status, with none: {feedback('status'):.2f} s")
    write_judgements(file := folder / "judgements.jsonl")
    print(f"add: {feedback('add', str(file)):.1f} s")
    print(f"status: {feedback('status'):.2f} s")
    write_pairs(root, range(JUDGEMENTS + PAIRS))  # all but the last batch have been judged
    with workspace_lock(root, "run"):  # so that the page samples no further batch
        waits = [1000 * seconds for seconds in time_the_page(root)]
    print(f"next pair, {len(waits)} times: median {statistics.median(waits):.0f} ms, most {max(waits):.0f} ms")
    (root / FILE).unlink()
    print(f"status, once the index is deleted: {feedback('status'):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
