"""The `generate` job: answers the rows of a file, scores the answers, and appends each batch to the output."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..config.yaml_files import write_atomically
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..datasets.rows import Message
from ..errors import require_format
from ..rl.generation import AnswerGenerator, requests_for
from ..rl.metrics import is_finished
from ..rl.scoring import Scorers
from ..stage_inputs.context import Context
from ..stage_inputs.generate_request import MOST_PROMPTS_PER_CALL, RESPONSES_FILE, GenerateRequest
from ..stage_inputs.prompt_spool import SpooledRow, json_line, read_spool
from ..stage_inputs.requests import request_of, stored_request
from ..storage.links import link_or_copy
from ..trajectories import Trajectory

PROGRESS_FILE = "progress.json"
FORMAT = 1


class WrittenSoFar(BaseModel):
    """How much of the output is whole. What lies behind `size` is the rest of a batch that was cut short."""

    format: int = FORMAT
    rows: int = 0
    size: int = 0
    answers: int = 0
    #: The answers that were cut off at their limit.
    truncated: int = 0
    #: The answers that have a score, and the sum of those.
    scored: int = 0
    score_sum: float = 0.0

    @property
    def mean_score(self) -> float | None:
        """The mean of the scores, or None if there are none."""
        if not self.scored:
            return None
        return self.score_sum / self.scored


class OutputFile:
    """The growing output. It is its own checkpoint, so a kill costs no more than the batch that was under way."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / RESPONSES_FILE
        self._progress_file = folder / PROGRESS_FILE
        self.path.touch()

        self.written = WrittenSoFar()
        if self._progress_file.exists():
            stored = WrittenSoFar.model_validate_json(self._progress_file.read_bytes())
            require_format(self._progress_file, stored.format, FORMAT)
            if stored.size <= self.path.stat().st_size:
                self.written = stored
        os.truncate(self.path, self.written.size)

    def append(self, rows: Sequence[dict[str, Any]], truncated: int) -> None:
        """Add a batch of finished rows."""
        with self.path.open("ab") as file:
            file.writelines(json_line(row) for row in rows)
            file.flush()
            os.fsync(file.fileno())
            self.written.size = file.tell()

        scores = [score for row in rows for score in row.get("scores", ()) if score is not None]
        self.written.rows += len(rows)
        self.written.answers += sum(len(row["responses"]) for row in rows)
        self.written.truncated += truncated
        self.written.scored += len(scores)
        self.written.score_sum += sum(scores)
        write_atomically(self._progress_file, self.written.model_dump_json())


def run(context: Context) -> None:
    """Write the rows of the spool with their answers, from where an earlier run has stopped."""
    request = request_of(context.locations, GenerateRequest)
    output = OutputFile(stored_request(context.locations).work_folder)
    if output.written.rows:
        context.report.note(f"Resuming after row {output.written.rows:,}.")
    if output.written.rows < request.rows:
        _answer_the_rest(context, request, output)

    written = output.written
    link_or_copy(output.path, context.folder("") / RESPONSES_FILE)
    context.write_results({"answers": written.answers, "truncated": written.truncated, "reward": written.mean_score})


def _answer_the_rest(context: Context, request: GenerateRequest, output: OutputFile) -> None:
    home = stored_request(context.locations).home
    request.model.require_unchanged()
    renderer = Renderer(load_tokenizer(request.model.folder))
    scorers = _scorers(context, request, renderer, home)
    generator = AnswerGenerator(context, renderer, request.temperature, request.top_p, request.top_k)
    models = context.start(**scorers.specs)
    request.model.require_unchanged()  # again, since loading may take minutes

    sampler = models["sampler"]
    batch_size = sampler.prompts_per_call(request.samples, context.uses["sampler"].reads.new_tokens)
    batch_size = min(batch_size, MOST_PROMPTS_PER_CALL)
    spool = context.cleanup.enter_context(closing(read_spool(home, output.written.rows)))

    context.report.phase("sampling", request.rows, "rows", output.written.rows)
    while batch := list(itertools.islice(spool, batch_size)):
        records = []
        requests = []
        for number, (_, record) in enumerate(batch, start=output.written.rows):
            if record:
                records.append(record)
                requests += requests_for([record], number, request.samples, request.seed)

        samples = []
        scores = []
        if records:
            samples = generator.generate(sampler, requests)
            scores = [reward.total for reward in scorers.score(models, records, samples).result()]

        truncated = sum(not is_finished(sample, renderer) for answers in samples for sample in answers)
        output.append(_output_rows(request, batch, iter(samples), iter(scores)), truncated)
        shown = {}
        if output.written.mean_score is not None:
            shown["reward"] = output.written.mean_score
        context.report.advance(len(batch), shown)


def _scorers(context: Context, request: GenerateRequest, renderer: Renderer, home: Path) -> Scorers:
    """Open the requested rewards. They are tried on the rows that lie beside the spool."""
    scorers = Scorers(context, renderer, trial_root=home)
    if context.plays_episodes and request.scored_tasks:
        scorers.add_environment()
    for name, reward in request.rewards.items():
        scorers.add(name, reward.source, reward.weight, tasks=frozenset(reward.tasks))
    return scorers


def _output_rows(
    request: GenerateRequest,
    batch: Sequence[SpooledRow],
    samples: Iterator[list[Trajectory]],
    scores: Iterator[float | None],
) -> list[dict[str, Any]]:
    """Add each row's answers and their scores to its own fields."""
    rows: list[dict[str, Any]] = []
    for values, record in batch:
        if record is None:
            rows.append(values | {"responses": []})
            continue

        answers = next(samples)
        row = dict(values)
        transcript = answers[0].transcript
        if transcript and transcript.tools and not record.tools:
            row["tools"] = transcript.tools
        row["responses"] = [_response(record, answer) for answer in answers]
        row_scores = list(itertools.islice(scores, len(answers)))
        if record.task in request.scored_tasks:
            row["scores"] = row_scores
        rows.append(row)
    return rows


def _response(record: PreparedRow, sample: Trajectory) -> str | list[Message]:
    """Return an answer's text, or an episode's turns. They begin with its opening if that is not the row's prompt."""
    transcript = sample.transcript
    if transcript is None:
        return sample.text
    if transcript.messages[: transcript.opening] == record.prompt:
        return transcript.messages[transcript.opening :]
    return transcript.messages
