"""Says which model is the best, and by how much. The report opens with this, and the terminal's tables end with it."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.rounds.evaluations import Gain, gain_over_baseline
from rlhf_core.rounds.history import SFT, Choice, name_of, read_choices
from rlhf_core.rounds.ranking import listed

from .comparisons import ComparedModel, Comparison, Evaluations, merge_comparisons, read_sample_rows


@dataclass(frozen=True)
class Conclusion:
    """A headline about the best model, and the sentences that support it."""

    headline: str
    sentences: list[str]
    #: The model that the headline names, and the comparison that shows it.
    winner: ComparedModel | None = None
    evidence: Comparison | None = None


def _interpret_gain(gain: Gain, baseline_title: str) -> str:
    if gain.low is None or gain.high is None:
        return "No interval is on record for this gain. An interval needs at least six prompts."
    if gain.is_clear:
        return f"It beats {baseline_title} by more than chance."
    if gain.high < 0:
        return f"It is worse than {baseline_title}."
    return f"The interval includes 0, so it may be no better than {baseline_title}."


def _describe_gain(model: ComparedModel, comparison: Comparison, opening: str = "Its gain") -> list[str]:
    """Return sentences on how a model did against the baseline, and on the judge's score if that disagrees."""
    baseline = comparison.baseline
    if model.gain is None:
        return [f"{opening} over {baseline.title} is not known, since answers were unscored."]

    sentences = [
        f"{opening} over {baseline.title} is {model.gain.text}, on {comparison.caption}.",
        _interpret_gain(model.gain, baseline.title),
    ]

    judge_score = model.metrics["judge"]
    baseline_score = baseline.metrics["judge"]
    is_judged = judge_score is not None and baseline_score is not None
    if model.gain.mean > 0 and is_judged and judge_score < baseline_score:
        sentences.append(f"But the judge scores it lower: {judge_score:.3g} against {baseline_score:.3g}.")

    losses = [part.name for part in comparison.parts if part.model == model.title and part.verdict == "worse"]
    if losses:
        sentences.append(f"It is worse than {baseline.title} on {listed(losses)}.")
    return sentences


def _choice_of_champion(evaluations: Evaluations) -> Choice | None:
    """Return the rollback or new line that chose the present champion, or None if the gate did."""
    choices = read_choices(evaluations.root)
    promotions = [number for number, outcome in evaluations.outcomes.items() if outcome.promoted]
    if choices and choices[-1].after >= max(promotions, default=0):
        return choices[-1]
    return None


def _last_measurement(evaluations: Evaluations, round_number: int) -> tuple[ComparedModel, Comparison] | None:
    """Find a round's model in the last round that measured it."""
    for comparison in reversed(evaluations.of_rounds.values()):
        for model in comparison.models:
            if model.round == round_number:
                return model, comparison
    return None


def conclude_from_rounds(evaluations: Evaluations) -> Conclusion:
    """Name the champion, say how it became that, and give its gain from the last round that measured it."""
    champion = evaluations.standing.champion
    headline = f"The champion is {name_of(champion)}."

    history = []
    choice = _choice_of_champion(evaluations)
    if choice and choice.new_line:
        history.append("A new line of rounds began with it.")
    elif choice:
        history.append("A rollback chose it.")

    if champion == SFT:
        when = "since" if choice else "yet"
        return Conclusion(headline, [*history, f"No round has passed the gate {when}."])

    outcome = evaluations.outcomes.get(champion)
    if outcome and not outcome.promoted:
        history.append(f"The gate had {outcome.verdict}.")

    measurement = _last_measurement(evaluations, champion)
    if measurement is None:
        return Conclusion(headline, history)

    model, comparison = measurement
    has_interval = model.gain is not None and model.gain.low is not None
    # A promotion over the SFT model would only repeat the gain over the baseline, if that has its interval.
    if outcome and outcome.promoted and (outcome.parent != SFT or not has_interval):
        history.append(f"It was {outcome.verdict}.")
    return Conclusion(headline, [*_describe_gain(model, comparison), *history], model, comparison)


def _rank_by_gain(comparison: Comparison) -> list[ComparedModel]:
    """Sort the models that have a gain, the best first. Those whose gain may be chance come last."""

    def rank(model: ComparedModel) -> tuple[bool, float]:
        assert model.gain
        return model.gain.is_clear, model.gain.mean

    measured = [model for model in comparison.models if model.gain]
    return sorted(measured, key=rank, reverse=True)


def _gain_between(root: Path, model: ComparedModel, rival: ComparedModel) -> Gain | None:
    """Measure a model's gain over another model of its comparison, if the answers of both are stored."""
    if not model.answers or not rival.answers:
        return None

    model_rows = read_sample_rows(root, model.answers.stage)
    rival_rows = read_sample_rows(root, rival.answers.stage)
    rows = []
    for number, (model_row, rival_row) in enumerate(zip(model_rows, rival_rows, strict=False)):
        group = model_row.get("group", number)
        answers = {"policy": model_row[model.answers.key], "baseline": rival_row[rival.answers.key]}
        rows.append({**model_row, "group": group, **answers})
    return gain_over_baseline(rows)


def _conclude_from_comparison(root: Path, comparison: Comparison) -> Conclusion:
    """Name the best model of one comparison."""
    ranked = _rank_by_gain(comparison)
    if not ranked and comparison.parts:
        return Conclusion("The models were measured by benchmarks alone.", [], evidence=comparison)
    if not ranked:
        return Conclusion("No model has been scored.", ["The evaluation had no score from a reward or a judge."])

    best = ranked[0]
    if not (best.gain and best.gain.is_clear):
        headline = f"No trained model is shown to beat {comparison.baseline.title}."
        sentences = _describe_gain(best, comparison, f"The gain of {best.title}")
        return Conclusion(headline, sentences, evidence=comparison)

    headline = f"The best model is {best.title}."
    sentences = _describe_gain(best, comparison)
    if len(ranked) > 1:
        runner_up = ranked[1]
        lead = _gain_between(root, best, runner_up)
        if lead:
            sentences.append(f"Its gain over {runner_up.title} is {lead.text}.")
            if not lead.is_clear:
                headline = f"{best.title} and {runner_up.title} are too close to call."
    return Conclusion(headline, sentences, best, comparison)


def conclude_from_stages(evaluations: Evaluations) -> Conclusion:
    """Name the best of the models that the stages have evaluated, as far as their figures can be compared."""
    comparisons = merge_comparisons(evaluations.of_stages.values())
    if not comparisons:
        return Conclusion("No model has been evaluated yet.", [])

    conclusions = [_conclude_from_comparison(evaluations.root, comparison) for comparison in comparisons]
    if len(conclusions) == 1:
        return conclusions[0]

    sentences = []
    for comparison in comparisons:
        for model in comparison.models:
            sentences += _describe_gain(model, comparison, f"The gain of {model.title}")

    # RL may have begun with the other comparison's winner. RL's own evaluation then holds both, and so ranks them.
    by_winner = {conclusion.winner.title: conclusion for conclusion in conclusions if conclusion.winner}
    for conclusion in conclusions:
        if conclusion.evidence and conclusion.evidence.baseline.title in by_winner:
            about_baseline = by_winner[conclusion.evidence.baseline.title]
            best = conclusion if conclusion.winner else about_baseline
            return Conclusion(best.headline, sentences, best.winner, best.evidence)

    if not by_winner:
        return Conclusion("No trained model is shown to beat its baseline.", sentences)
    reason = "Their evaluations differ in the scorer, the prompts, the baseline or the limits on an answer."
    return Conclusion("The trained models cannot be ranked.", [reason, *sentences])
