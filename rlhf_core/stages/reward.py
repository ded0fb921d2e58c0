"""A Bradley-Terry reward model, trained from the SFT model; or the reward that the user already has."""

from dataclasses import replace

import numpy as np

from ..algorithms.objectives import Ranking
from ..config.params import NO_REWARD
from ..datasets.chat import Renderer, load_tokenizer
from ..diagnostics.training import chance_warning
from ..errors import RunError
from ..modeling.groups import Group
from ..models.files import ModelSource, find_model
from ..rewards.heads import convert, inspect_reward_model
from ..rewards.sources import kind_of
from ..rewards.totals import totals
from ..workers.specs import Example, Task
from .context import Context
from .fitting import fit, in_chunks, infer_all, summary
from .models import INFERENCE_CHUNK
from .publishing import copy_weights, publish_scorer
from .scoring import Scorers
from .sources import REWARD_MODEL, SFT_MODEL


def ranking(groups: list[Group]) -> Task:
    return Task(Ranking(len(groups)), [Example(group) for group in groups])


def _accuracy(context: Context, scores: np.ndarray) -> dict[str, float]:
    """Measure pairwise accuracy, and warn if it is near chance. `scores` is [pairs, 2], chosen first; a tie is half."""
    accuracy = float((np.sign(scores[:, 0] - scores[:, 1]).mean() + 1) / 2)
    if warning := chance_warning(accuracy, len(scores)):
        context.report.warn(warning)
    return {"accuracy": accuracy, "held_out_pairs": len(scores)}


def _adopt(context: Context, source: str, renderer: Renderer) -> None:
    context.report.note("There is no reward model." if source == NO_REWARD else f"Using {source} as it is.")
    metrics: dict[str, float] = {"steps": 0}
    if source == NO_REWARD or kind_of(source) != "model":
        # The record holds the hashes of the inputs, so an edit to the function reruns the stages that use it.
        context.write_record(REWARD_MODEL, source=source)
        context.write_results(metrics, [])
        return
    given = find_model(context.root, ModelSource("reward.from", source))
    model = inspect_reward_model(given, f"reward.from: {source}")
    folder = context.folder(REWARD_MODEL)
    if model.is_foreign:
        convert(model, folder)
    else:
        copy_weights(model.folder, folder)
    load_tokenizer(model.folder).save_pretrained(folder)
    if context.uses and (records := context.held_out("preference", context.params.reward.eval_pairs)):
        scorers = Scorers(context, renderer)
        scorers.add("reward", source, folder=folder)
        remotes = context.start(**scorers.specs)
        scores = []
        for chunk in in_chunks(context, "evaluating", "rows", len(records), INFERENCE_CHUNK):
            part = records[chunk.start : chunk.stop]
            groups = [replace(record.group, trained=None) for record in part]
            scores.append(totals(scorers.score(remotes, part, groups).result()))
        metrics |= _accuracy(context, np.concatenate(scores).reshape(-1, 2))
    context.write_record(REWARD_MODEL, given=source)
    context.write_results(metrics, [])


def run(context: Context) -> None:
    settings, source = context.params.reward, context.root / SFT_MODEL
    renderer = Renderer(load_tokenizer(source))
    if settings.from_:
        _adopt(context, settings.from_, renderer)
        return

    data = context.training_data("preference")
    model = context.start()["policy"]
    history = fit(context, model, settings, data, ranking)
    held_out = context.held_out("preference", settings.eval_pairs)
    outputs = infer_all(context, model, [record.group for record in held_out or data.take([0])], "evaluating")
    scores = np.array([[output.score for output in pair] for pair in outputs])
    if not np.isfinite(scores).all():
        raise RunError("The reward model gives NaN or infinite scores. Lower reward.learning_rate.")
    mean, std = float(scores.mean()), float(scores.std()) or 1.0
    publish_scorer(context, model, REWARD_MODEL, source, renderer, reward_mean=mean, reward_std=std)
    measured = _accuracy(context, scores) if held_out else {}
    context.write_results({**measured, **summary(history), "mean": mean, "std": std}, history)
