"""The `reward` stage: trains a Bradley-Terry reward model on pairs and judgements, or takes the user's own reward."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..algorithms.objectives import RankingObjective
from ..config.params import NO_REWARD, OWN_PAIRS
from ..config.reward_kinds import reward_kind_of
from ..datasets.prepared import JoinedRowSets, PreparedRow, PreparedSplit, RowSet
from ..datasets.render.renderer import Renderer, load_tokenizer, save_tokenizer
from ..diagnostics.training import chance_warning
from ..errors import InputError, RunError
from ..models.files import ModelSource, find_model, load_config
from ..rewards.heads import RewardModel, convert_reward_model, inspect_reward_model
from ..rewards.totals import totals
from ..rl.scoring import Scorers
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import REWARD_MODEL, SFT_MODEL
from ..stage_inputs.required_models import INFERENCE_CHUNK
from ..stage_inputs.snapshots import JUDGED_PAIRS
from ..training.data_order import shuffled
from ..training.export import copy_weights, publish_scorer
from ..training.feedback_dataset import FeedbackDataset, feedback_dataset, judgement_counts
from ..training.supervised_loop import in_chunks, infer_all, summarise, train
from ..trajectories import Trajectory
from ..workers.remote import RemoteModel
from ..workers.sampler import with_text
from ..workers.specs import LossTask, TrainingExample

#: With fewer held-out pairs than this, training pairs help to set the reward's scale.
FEWEST_FOR_SCALE = 32


def run(context: Context) -> None:
    """Train the reward model, or record the reward that `reward.from` names."""
    given = context.params.shared_reward
    sft = context.root / SFT_MODEL
    if "policy" not in context.uses:
        _use_given_reward(context, str(given), Renderer(load_tokenizer(sft)))
    elif given:
        _train(context, _trainable_folder(context, given))
    else:
        _train(context, sft)


def _pairwise_accuracy(scores: np.ndarray) -> float:
    """Return the share of pairs whose chosen answer scores higher. `scores` is [pairs, 2], and a tie counts as half."""
    signs = np.sign(scores[:, 0] - scores[:, 1])
    return float((signs.mean() + 1) / 2)


def _accuracy_metrics(context: Context, scores: np.ndarray) -> dict[str, float]:
    """Measure the held-out accuracy, and warn if it is near chance."""
    accuracy = _pairwise_accuracy(scores)
    warning = chance_warning(accuracy, len(scores))
    if warning:
        context.report.warn(warning)
    return {"accuracy": accuracy, "held_out_pairs": len(scores)}


def _inspect_given_model(context: Context, source: str) -> RewardModel:
    folder = find_model(context.root, ModelSource("reward.from", source))
    return inspect_reward_model(folder, f"reward.from: {source}")


def _use_given_reward(context: Context, source: str, renderer: Renderer) -> None:
    """Record the user's reward with no training. A model is also copied, and measured on the held-out pairs."""
    if source == NO_REWARD:
        context.report.note("There is no reward model.")
    else:
        context.report.note(f"Using {source} as it is.")

    metrics: dict[str, float] = {"steps": 0}
    if source == NO_REWARD or reward_kind_of(source) != "model":
        # The record holds the hashes of the inputs, so an edit to the function reruns the stages that use it.
        context.write_record(REWARD_MODEL, source=source)
        context.write_results(metrics, [])
        return

    model = _inspect_given_model(context, source)
    folder = context.folder(REWARD_MODEL)
    if model.is_foreign:
        convert_reward_model(model, folder)
    else:
        copy_weights(model.folder, folder)
    save_tokenizer(load_tokenizer(model.folder), folder)

    if "reward" in context.uses:
        held_out = context.held_out("preference", context.params.reward.eval_pairs)
        if held_out:
            scores = _score_with_given_model(context, source, folder, held_out, renderer)
            metrics |= _accuracy_metrics(context, scores)
    context.write_record(REWARD_MODEL, given=source)
    context.write_results(metrics, [])


def _score_with_given_model(
    context: Context, source: str, folder: Path, pairs: list[PreparedRow], renderer: Renderer
) -> np.ndarray:
    """Score pairs as RL would score sampled answers. Returns an array [pairs, 2]."""
    scorers = Scorers(context, renderer)
    scorers.add("reward", source, folder=folder)
    models = context.start(**scorers.specs)

    scores = []
    for chunk in in_chunks(context, "evaluating", "rows", len(pairs), INFERENCE_CHUNK):
        records = pairs[chunk.start : chunk.stop]
        samples = []
        for record in records:
            samples.append([with_text(Trajectory.of(ids, []), renderer) for ids in record.group.answers])
        scores.append(totals(scorers.score(models, records, samples).result()))
    return np.concatenate(scores).reshape(-1, 2)


def _trainable_folder(context: Context, source: str) -> Path:
    """Return a folder with the user's reward model as a plain sequence classifier."""
    model = _inspect_given_model(context, source)
    if not model.is_foreign:
        return model.folder
    folder = context.folder(".converted/reward")
    convert_reward_model(model, folder)
    save_tokenizer(load_tokenizer(model.folder), folder)
    return folder


def _ranking_task(records: list[PreparedRow]) -> LossTask:
    return LossTask(RankingObjective(len(records)), [TrainingExample(record.group) for record in records])


def _train(context: Context, source: Path) -> None:
    """Train from the SFT model on all pairs, or from the user's reward model on the judgements alone."""
    settings = context.params.reward
    renderer = Renderer(load_tokenizer(source))
    feedback = feedback_dataset(context, JUDGED_PAIRS, renderer)
    if settings.from_:
        data = JoinedRowSets([feedback.train])
    else:
        data = JoinedRowSets([PreparedSplit(context.root / OWN_PAIRS, "train"), feedback.train])

    if not len(data):
        reason = "Every judged pair is held out or unusable, so the reward model has nothing to learn from."
        if not settings.from_:
            raise InputError(reason)
        context.report.note(reason)
        _use_given_reward(context, settings.from_, renderer)
        return
    if len(feedback.train) or len(feedback.held_out):
        context.report.note(
            f"Learning from {len(feedback.train):,} judged pairs. "
            f"{len(feedback.held_out):,} more are held out to test it."
        )

    model = context.start(policy=context.spec_of(context.uses["policy"], source))["policy"]
    history = train(context, model, settings, data, _ranking_task)

    judged_count = min(len(feedback.held_out), settings.eval_pairs)
    held_out = feedback.held_out.take(range(judged_count))
    if not settings.from_:
        held_out += context.held_out("preference", settings.eval_pairs)
    scores = _score_pairs(context, model, held_out + _extra_pairs_for_scale(context, data, feedback, len(held_out)))

    mean, std = _reward_scale(source, scores)
    publish_scorer(context, model, REWARD_MODEL, source, renderer, reward_mean=mean, reward_std=std)
    context.write_record(REWARD_MODEL, **judgement_counts(context, JUDGED_PAIRS))

    metrics: dict[str, float] = {}
    if held_out:
        metrics |= _accuracy_metrics(context, scores[: len(held_out)])
    if len(feedback.train):
        metrics["judged_pairs"] = len(feedback.train)
    if judged_count:
        metrics["judged_accuracy"] = _pairwise_accuracy(scores[:judged_count])
        metrics["judged_held_out_pairs"] = judged_count
    context.write_results({**metrics, **summarise(history), "mean": mean, "std": std}, history)


def _extra_pairs_for_scale(
    context: Context, data: RowSet, feedback: FeedbackDataset, held_out: int
) -> list[PreparedRow]:
    """Return training pairs to score too, where the held-out ones are too few to set the scale."""
    if len(feedback.train) and held_out < FEWEST_FOR_SCALE:
        order = shuffled(len(data), context.params.seed)
        return data.take(order[: context.params.reward.eval_pairs].tolist())
    if not held_out:
        return data.take([0])
    return []


def _score_pairs(context: Context, model: RemoteModel, pairs: Sequence[PreparedRow]) -> np.ndarray:
    outputs = infer_all(context, model, [pair.group for pair in pairs], "evaluating")
    scores = np.array([[answer.score for answer in answers] for answers in outputs])
    if not np.isfinite(scores).all():
        raise RunError("The reward model gives NaN or infinite scores. Lower reward.learning_rate.")
    return scores


def _reward_scale(source: Path, scores: np.ndarray) -> tuple[float, float]:
    """Return the mean and the deviation of the model's raw outputs. RL standardises its rewards with them.

    The scores are already standardised with those of the model that training started from, so that is undone.
    """
    config = load_config(source, str(source))
    earlier_mean = getattr(config, "reward_mean", 0.0)
    earlier_std = getattr(config, "reward_std", 1.0)
    mean = earlier_mean + earlier_std * float(scores.mean())
    std = earlier_std * float(scores.std())
    return mean, std or 1.0
