"""What is recorded of sampled answers: a row for each, and statistics over them."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..config.ppo import PpoSettings
from ..datasets.prepared import Record
from ..datasets.render.renderer import Renderer
from ..rewards.totals import Reward, part_means, totals, with_neutral_scores
from ..storage.samples import Answer
from ..trajectories import Trajectory, Transcript
from .reward_inputs import prompt_text, with_calls


def repetition(tokens: np.ndarray) -> float:
    """The share of an answer's trigrams that repeat an earlier one."""
    if len(tokens) < 3:
        return 0.0
    ids = tokens.astype(np.int64)
    # Three ids of 21 bits make one number.
    trigrams = np.sort(ids[:-2] << 42 | ids[1:-1] << 21 | ids[2:])
    return int(np.count_nonzero(trigrams[1:] == trigrams[:-1])) / len(trigrams)


def sameness(samples: Sequence[Sequence[Trajectory]]) -> float:
    """The chance that two answers to different prompts are the same, token for token."""

    def equal_pairs(digests: Sequence[bytes]) -> int:
        return sum(count**2 for count in Counter(digests).values())

    by_prompt = [[hashlib.sha1(sample.own_tokens.tobytes()).digest() for sample in drawn] for drawn in samples]
    everything = [digest for digests in by_prompt for digest in digests]
    pairs = len(everything) ** 2 - sum(len(drawn) ** 2 for drawn in samples)
    return (equal_pairs(everything) - sum(map(equal_pairs, by_prompt))) / max(1, pairs)


def _of_episode(played: Transcript) -> Answer:
    turns = [f"{each['role']}: {with_calls(each)}" for each in played.messages[played.opening :]]
    if played.left_out is not None:
        turns.append(f"(no room was left for this observation) {played.left_out}")
    return {
        "text": "\n\n".join(turns),
        "finished": played.ending not in ("max_turns", "max_new_tokens"),
        **{name: getattr(played, name) for name in ("turns", "bad_calls", "ending", "problem", "messages")},
        **({"tools": played.tools} if played.tools else {}),
    }


def describe(sample: Trajectory, reward: Reward, renderer: Renderer) -> Answer:
    own = sample.own_tokens
    return {
        "text": sample.text,
        "reward": reward.total,
        "parts": reward.parts,
        "length": len(own),
        "finished": int(own[-1]) in renderer.stop_ids,
        "repetition": repetition(own),
        **(_of_episode(sample.transcript) if sample.transcript else {}),
    }


def describe_all(
    records: Sequence[Record], samples: Sequence[Sequence[Trajectory]], rewards: Sequence[Reward], renderer: Renderer
) -> list[Answer]:
    """Make a row for each answer. Answers to one prompt have the same `group`."""
    answers = [(number, sample) for number, drawn in enumerate(samples) for sample in drawn]
    return [
        {"group": number, "prompt": prompt_text(records[number]), **describe(sample, reward, renderer)}
        for (number, sample), reward in zip(answers, rewards, strict=True)
    ]


def differ(rewards: Sequence[Reward], ppo: PpoSettings) -> np.ndarray:
    """Whether each prompt's answers have different rewards, as training sees them. Otherwise they teach nothing."""
    scores = totals(rewards).astype(np.float32)
    if ppo.reward_clip and not ppo.normalise_reward:
        scores = scores.clip(-ppo.reward_clip, ppo.reward_clip)
    return np.ma.masked_invalid(scores.reshape(-1, ppo.samples)).ptp(axis=1).filled(0) > 0


def reward_statistics(rewards: Sequence[Reward], ppo: PpoSettings) -> dict[str, float]:
    """The mean and spread of a step's rewards. A step in which no answer has one has no such figures."""
    if all(each.total is None for each in rewards):
        return {}
    scores = with_neutral_scores(totals(rewards), ppo.samples)
    statistics = {"reward": float(scores.mean()), "reward_std": float(scores.std()) if np.ptp(scores) else 0.0}
    statistics |= {f"reward/{name}": mean for name, mean in part_means([each.parts for each in rewards]).items()}
    if ppo.samples > 1:
        statistics["equal_groups"] = float(1 - differ(rewards, ppo).mean())
    return statistics


def episode_statistics(answers: Sequence[Answer]) -> dict[str, float]:
    """The mean turns and bad calls of episodes, and the number that failed. Plain answers have none of them."""
    if "turns" not in answers[0]:
        return {}
    means = {name: float(np.mean([each[name] for each in answers])) for name in ("turns", "bad_calls")}
    return {**means, "failed_episodes": sum(bool(each["problem"]) for each in answers)}


def answer_statistics(answers: Sequence[Answer]) -> dict[str, float]:
    means = {name: float(np.mean([each[name] for each in answers])) for name in ("length", "finished", "repetition")}
    unscored = sum(answer["reward"] is None for answer in answers)
    counts = {**episode_statistics(answers), **({"unscored": unscored} if unscored else {})}
    return {**means, "truncated": 1 - means["finished"], **counts}
