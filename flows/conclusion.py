"""The answer that the report opens with and the terminal's tables end with: the best model, and by how much."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.rounds.evaluations import Gain, gain_over_baseline
from rlhf_core.rounds.history import SFT, name_of, read_choices

from .comparisons import Comparison, Entry, Evaluations, merged, read_rows


@dataclass(frozen=True)
class Conclusion:
    headline: str
    sentences: list[str]
    #: The model that the headline names, and the evaluation that shows it.
    winner: Entry | None = None
    evidence: Comparison | None = None


def _meaning(gain: Gain, baseline: str) -> str:
    if gain.low is None or gain.high is None:
        return "No interval is on record for this gain."
    if gain.is_clear:
        return f"It beats {baseline} by more than chance."
    if gain.high < 0:
        return f"It is worse than {baseline}."
    return f"The interval includes 0, so it may be no better than {baseline}."


def _gain_sentences(entry: Entry, comparison: Comparison, subject: str = "Its gain") -> list[str]:
    """Say how a model did against the baseline, and what the judge thinks if it disagrees."""
    baseline = comparison.baseline
    if entry.gain is None:
        return [f"{subject} over {baseline.title} is not known, since answers were unscored."]
    sentences = [
        f"{subject} over {baseline.title} is {entry.gain.text}, on {comparison.caption}.",
        _meaning(entry.gain, baseline.title),
    ]
    own, other = entry.figures["judge"], baseline.figures["judge"]
    if entry.gain.mean > 0 and None not in (own, other) and own < other:
        sentences.append(f"But the judge scores it lower: {own:.3g} against {other:.3g}.")
    return sentences


def of_champion(evaluations: Evaluations) -> Conclusion:
    """Name the champion, and give its gain from the last round in which it was measured."""
    now = evaluations.standing
    headline = f"The champion is {name_of(now.champion)}."
    choices = read_choices(evaluations.root)
    promotions = [number for number, outcome in evaluations.outcomes.items() if outcome.promoted]
    is_chosen = bool(choices) and choices[-1].after >= max(promotions, default=0)
    how = []
    if is_chosen and choices[-1].new_line:
        how.append("A new line of rounds began with it.")
    elif is_chosen:
        how.append("A rollback chose it.")
    if now.champion == SFT:
        return Conclusion(headline, [*how, f"No round has passed the gate {'since' if is_chosen else 'yet'}."])
    made = evaluations.outcomes.get(now.champion)
    if made and not made.promoted:
        how.append(f"The gate had {made.verdict}.")
    for comparison in reversed(evaluations.of_rounds.values()):
        for entry in comparison.models:
            if entry.round == now.champion:
                has_interval = entry.gain is not None and entry.gain.low is not None
                if made and made.promoted and (made.parent != SFT or not has_interval):
                    how.append(f"It was {made.verdict}.")
                return Conclusion(headline, [*_gain_sentences(entry, comparison), *how], entry, comparison)
    return Conclusion(headline, how)


def _ranked(comparison: Comparison) -> list[Entry]:
    """Sort the models that have a gain, the best first. Those whose gain may be chance come last."""
    measured = [(entry.gain, entry) for entry in comparison.models if entry.gain]
    measured.sort(key=lambda pair: (pair[0].is_clear, pair[0].mean), reverse=True)
    return [entry for _, entry in measured]


def _lead(root: Path, first: Entry, second: Entry) -> Gain | None:
    """Measure one model's gain over another of its comparison, from their answers."""
    if not first.answers or not second.answers:
        return None
    rows = [
        {"group": own.get("group", number), "policy": own[first.answers.key], "baseline": other[second.answers.key]}
        for number, (own, other) in enumerate(
            zip(read_rows(root, first.answers.stage), read_rows(root, second.answers.stage), strict=False)
        )
    ]
    return gain_over_baseline(rows)


def _best_within(root: Path, comparison: Comparison) -> Conclusion:
    ranked = _ranked(comparison)
    if not ranked:
        return Conclusion("No model has been scored.", ["The evaluation had no score from a reward or a judge."])
    best = ranked[0]
    if not (best.gain and best.gain.is_clear):
        sentences = _gain_sentences(best, comparison, f"The gain of {best.title}")
        return Conclusion(
            f"No trained model is shown to beat {comparison.baseline.title}.", sentences, None, comparison
        )
    headline = f"The best model is {best.title}."
    sentences = _gain_sentences(best, comparison)
    if len(ranked) > 1 and (lead := _lead(root, best, ranked[1])):
        sentences.append(f"Its gain over {ranked[1].title} is {lead.text}.")
        if not lead.is_clear:
            headline = f"{best.title} and {ranked[1].title} are too close to call."
    return Conclusion(headline, sentences, best, comparison)


def of_stages(evaluations: Evaluations) -> Conclusion:
    """Name the best of the models that the stages have evaluated, as far as their figures can be compared."""
    comparisons = merged(evaluations.of_stages.values())
    if not comparisons:
        return Conclusion("No model has been evaluated yet.", [])
    conclusions = [_best_within(evaluations.root, comparison) for comparison in comparisons]
    if len(conclusions) == 1:
        return conclusions[0]
    sentences = []
    for comparison in comparisons:
        for entry in comparison.models:
            sentences += _gain_sentences(entry, comparison, f"The gain of {entry.title}")
    # RL may have begun with the other stage's model. The two are then ranked by the evaluation that holds both.
    winners = {each.winner.title: each for each in conclusions if each.winner}
    for each in conclusions:
        if each.evidence and (start := winners.get(each.evidence.baseline.title)):
            best = each if each.winner else start
            return Conclusion(best.headline, sentences, best.winner, best.evidence)
    if not winners:
        return Conclusion("No trained model is shown to beat its baseline.", sentences)
    reason = "Their evaluations differ in the scorer, the prompts, the baseline or the limits on an answer."
    return Conclusion("The trained models cannot be ranked.", [reason, *sentences])
