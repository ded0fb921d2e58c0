"""A Bradley-Terry reward model, trained on pairs and on people's judgements; or the user's own reward."""

from pathlib import Path

import numpy as np

from ..algorithms.objectives import Ranking
from ..config.params import NO_REWARD, OWN_PAIRS
from ..config.reward_kinds import kind_of
from ..datasets.prepared import Joined, PreparedSplit
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..diagnostics.training import chance_warning
from ..errors import InputError, RunError
from ..models.files import ModelSource, find_model, load_config
from ..rewards.heads import convert, inspect_reward_model
from ..rewards.totals import totals
from ..rl.scoring import Scorers
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import REWARD_MODEL, SFT_MODEL
from ..stage_inputs.required_models import INFERENCE_CHUNK
from ..stage_inputs.snapshots import JUDGED_PAIRS
from ..training.export import copy_weights, publish_scorer
from ..training.feedback_dataset import judged_rows, learnt_from
from ..training.supervised_loop import fit, in_chunks, infer_all, shuffled, summary
from ..trajectories import Group, Trajectory
from ..workers.sampler import with_text
from ..workers.specs import LossTask, TrainingExample

FEWEST_FOR_SCALE = 32


def ranking(groups: list[Group]) -> LossTask:
    return LossTask(Ranking(len(groups)), [TrainingExample(group) for group in groups])


def _share_right(scores: np.ndarray) -> float:
    """The pairwise accuracy. `scores` is [pairs, 2], chosen first; a tie is half."""
    return float((np.sign(scores[:, 0] - scores[:, 1]).mean() + 1) / 2)


def _accuracy(context: Context, scores: np.ndarray) -> dict[str, float]:
    """Measure the accuracy, and warn if it is near chance."""
    accuracy = _share_right(scores)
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
    if "reward" in context.uses and (records := context.held_out("preference", context.params.reward.eval_pairs)):
        scorers = Scorers(context, renderer)
        scorers.add("reward", source, folder=folder)
        remotes = context.start(**scorers.specs)
        scores = []
        for chunk in in_chunks(context, "evaluating", "rows", len(records), INFERENCE_CHUNK):
            part = records[chunk.start : chunk.stop]
            pairs = [[with_text(Trajectory.of(ids, []), renderer) for ids in row.group.answers] for row in part]
            scores.append(totals(scorers.score(remotes, part, pairs).result()))
        metrics |= _accuracy(context, np.concatenate(scores).reshape(-1, 2))
    context.write_record(REWARD_MODEL, given=source)
    context.write_results(metrics, [])


def _given_for_training(context: Context, source: str) -> Path:
    """The folder of the user's reward model, as a plain sequence classifier that can be trained on."""
    model = inspect_reward_model(find_model(context.root, ModelSource("reward.from", source)), f"reward.from: {source}")
    if not model.is_foreign:
        return model.folder
    convert(model, folder := context.folder(".converted/reward"))
    load_tokenizer(model.folder).save_pretrained(folder)
    return folder


def _train(context: Context, source: Path) -> None:
    """Train from the SFT model on all pairs, or from the user's reward model on the judgements alone."""
    settings, renderer = context.params.reward, Renderer(load_tokenizer(source))
    judged = judged_rows(context, JUDGED_PAIRS, renderer)
    own = [] if settings.from_ else [PreparedSplit(context.root / OWN_PAIRS, "train")]
    if not len(data := Joined([*own, judged.train])):
        reason = "Every judged pair is held out or unusable, so the reward model has nothing to learn from."
        if not settings.from_:
            raise InputError(reason)
        context.report.note(reason)
        _adopt(context, settings.from_, renderer)
        return
    if len(judged.train) or len(judged.held_out):
        context.report.note(
            f"Learning from {len(judged.train):,} judged pairs. {len(judged.held_out):,} more are held out to test it."
        )
    model = context.start(policy=context.spec_of(context.uses["policy"], source))["policy"]
    history = fit(context, model, settings, data, lambda records: ranking([record.group for record in records]))

    judged_held_out = judged.held_out.take(range(min(len(judged.held_out), settings.eval_pairs)))
    held_out = judged_held_out + (context.held_out("preference", settings.eval_pairs) if own else [])
    # The scores' mean and deviation set the reward's scale, which a few pairs would leave to chance.
    is_short = len(judged.train) and len(held_out) < FEWEST_FOR_SCALE
    rows = shuffled(len(data), context.params.seed)[: settings.eval_pairs].tolist() if is_short else []
    scored = held_out + data.take(rows) or data.take([0])
    outputs = infer_all(context, model, [record.group for record in scored], "evaluating")
    scores = np.array([[output.score for output in pair] for pair in outputs])
    if not np.isfinite(scores).all():
        raise RunError("The reward model gives NaN or infinite scores. Lower reward.learning_rate.")
    # The scores come normalised as the model that training started from did it.
    before = load_config(source, str(source))
    scale = getattr(before, "reward_std", 1.0)
    mean = getattr(before, "reward_mean", 0.0) + scale * float(scores.mean())
    std = scale * float(scores.std()) or 1.0
    publish_scorer(context, model, REWARD_MODEL, source, renderer, reward_mean=mean, reward_std=std)
    context.write_record(REWARD_MODEL, **learnt_from(context, JUDGED_PAIRS))
    measured = _accuracy(context, scores[: len(held_out)]) if held_out else {}
    if len(judged.train):
        measured["judged_pairs"] = len(judged.train)
    if count := len(judged_held_out):
        measured |= {"judged_accuracy": _share_right(scores[:count]), "judged_held_out_pairs": count}
    context.write_results({**measured, **summary(history), "mean": mean, "std": std}, history)


def run(context: Context) -> None:
    given, sft = context.params.reward.from_, context.root / SFT_MODEL
    if "policy" in context.uses:
        _train(context, _given_for_training(context, given) if given else sft)
    else:
        _adopt(context, str(given), Renderer(load_tokenizer(sft)))
