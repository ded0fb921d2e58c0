"""Describes sampled answers: a row for each, and metrics over them."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ..config.ppo import PpoSettings
from ..datasets.message_text import conversation_text
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..rewards.totals import Reward, part_means, totals, with_neutral_scores
from ..rounds.prompts import prompt_id_of
from ..storage.samples import Answer
from ..trajectories import Trajectory, Transcript
from .reward_inputs import prompt_text
from .state import Metrics


def repetition(tokens: np.ndarray) -> float:
    """Return the share of an answer's trigrams that repeat an earlier one."""
    if len(tokens) < 3:
        return 0.0
    ids = tokens.astype(np.int64)
    # Three ids of 21 bits make one number.
    trigrams = np.sort(ids[:-2] << 42 | ids[1:-1] << 21 | ids[2:])
    repeats = int(np.count_nonzero(trigrams[1:] == trigrams[:-1]))
    return repeats / len(trigrams)


def _equal_pairs(digests: Sequence[bytes]) -> int:
    """Count the ordered pairs of equal digests, including each digest with itself."""
    return sum(count**2 for count in Counter(digests).values())


def sameness(samples: Sequence[Sequence[Trajectory]]) -> float:
    """Return the chance that two answers to different prompts are the same, token for token."""
    all_digests = []
    pairs_within_prompts = 0
    equal_within_prompts = 0
    for answers in samples:
        digests = [hashlib.sha1(answer.own_tokens.tobytes()).digest() for answer in answers]
        all_digests += digests
        pairs_within_prompts += len(digests) ** 2
        equal_within_prompts += _equal_pairs(digests)

    pairs = len(all_digests) ** 2 - pairs_within_prompts
    equal = _equal_pairs(all_digests) - equal_within_prompts
    return equal / max(1, pairs)


def _describe_episode(transcript: Transcript) -> Answer:
    """Return the keys that an episode's row adds to that of a plain answer, or replaces in it."""
    text = conversation_text(transcript.messages[transcript.opening :])
    if transcript.left_out is not None:
        text += f"\n\n(no room was left for this observation) {transcript.left_out}"

    row: Answer = {
        "text": text,
        "turns": transcript.turns,
        "bad_calls": transcript.bad_calls,
        "ending": transcript.ending,
        "problem": transcript.problem,
        "messages": transcript.messages,
    }
    if transcript.tools:
        row["tools"] = transcript.tools
    if transcript.is_agent:
        row["branches"] = 1 + len(transcript.other_conversations)
        row["other_conversations"] = transcript.other_conversations
    return row


def is_finished(sample: Trajectory, renderer: Renderer) -> bool:
    """Return whether an answer or an episode ended before any limit cut it off. A failure is no such limit."""
    transcript = sample.transcript
    # An agent may end its last turn with a stop string. An environment may be done after a turn that was cut.
    if transcript and (transcript.is_agent or transcript.ending != "done"):
        return transcript.ending not in ("max_turns", "max_new_tokens", "turn_limit")
    return int(sample.own_tokens[-1]) in renderer.stop_ids


def describe(sample: Trajectory, reward: Reward, renderer: Renderer) -> Answer:
    """Make the row that describes one answer or episode."""
    tokens = sample.own_tokens
    row: Answer = {
        "text": sample.text,
        "reward": reward.total,
        "parts": reward.parts,
        "length": len(tokens),
        "finished": is_finished(sample, renderer),
        "repetition": repetition(tokens),
    }
    if sample.transcript:
        row |= _describe_episode(sample.transcript)
    return row


def _describe_prompt(record: PreparedRow) -> Answer:
    row: Answer = {"id": prompt_id_of(record), "prompt": prompt_text(record), "fields": record.fields}
    if record.task:
        row["task"] = record.task
    return row


def describe_all(
    records: Sequence[PreparedRow],
    samples: Sequence[Sequence[Trajectory]],
    rewards: Sequence[Reward],
    renderer: Renderer,
) -> list[Answer]:
    """Make a row for each answer. Answers to one prompt have the same `group`."""
    prompts = [_describe_prompt(record) for record in records]
    numbered = [(number, sample) for number, answers in enumerate(samples) for sample in answers]
    rows = []
    for (number, sample), reward in zip(numbered, rewards, strict=True):
        rows.append({"group": number} | prompts[number] | describe(sample, reward, renderer))
    return rows


def rewards_differ(rewards: Sequence[Reward], ppo: PpoSettings) -> np.ndarray:
    """Return, for each prompt, whether training sees different rewards for its answers. If not, they teach nothing."""
    scores = totals(rewards).astype(np.float32)
    if ppo.reward_clip and not ppo.normalise_reward:
        scores = scores.clip(-ppo.reward_clip, ppo.reward_clip)
    by_prompt = np.ma.masked_invalid(scores.reshape(-1, ppo.group_size))
    spreads = by_prompt.ptp(axis=1).filled(0)
    return spreads > 0


def reward_metrics(rewards: Sequence[Reward], ppo: PpoSettings) -> Metrics:
    """Return the mean and the spread of a step's rewards. A step with no reward at all has no such metrics."""
    if all(reward.total is None for reward in rewards):
        return {}
    scores = with_neutral_scores(totals(rewards), ppo.group_size)
    metrics = {"reward": float(scores.mean()), "reward_std": 0.0}
    if np.ptp(scores):  # rounding would give equal scores a deviation above 0
        metrics["reward_std"] = float(scores.std())

    for name, mean in part_means([reward.parts for reward in rewards]).items():
        metrics[f"reward/{name}"] = mean
    if ppo.group_size > 1:
        metrics["equal_groups"] = float(1 - rewards_differ(rewards, ppo).mean())
    return metrics


def _mean_of(answers: Sequence[Answer], name: str) -> float:
    return float(np.mean([answer[name] for answer in answers]))


def episode_metrics(answers: Sequence[Answer]) -> Metrics:
    """Return the mean turns, bad tool calls and branches of episodes, and how many failed. Plain answers have none."""
    episodes = [answer for answer in answers if "turns" in answer]
    if not episodes:
        return {}
    metrics = {
        "turns": _mean_of(episodes, "turns"),
        "bad_calls": _mean_of(episodes, "bad_calls"),
        "failed_episodes": sum(1 for episode in episodes if episode["problem"]),
    }
    of_agents = [episode for episode in episodes if "branches" in episode]
    if of_agents:
        metrics["branches"] = _mean_of(of_agents, "branches")
    return metrics


def answer_metrics(answers: Sequence[Answer]) -> Metrics:
    """Return the answers' mean length and repetition, and the shares that finished or were cut off."""
    metrics = {name: _mean_of(answers, name) for name in ("length", "finished", "repetition")}
    metrics["truncated"] = 1 - metrics["finished"]
    metrics |= episode_metrics(answers)

    unscored = sum(1 for answer in answers if answer["reward"] is None)
    if unscored:
        metrics["unscored"] = unscored
    return metrics


def by_task(answers: Sequence[Answer]) -> dict[str, list[Answer]]:
    """Sort the answers by task, and the tasks by name. A job without `tasks` gives an empty dictionary."""
    answers_by_task: dict[str, list[Answer]] = {}
    for answer in answers:
        if "task" in answer:
            answers_by_task.setdefault(answer["task"], []).append(answer)
    return dict(sorted(answers_by_task.items()))


def task_metrics(answers: Sequence[Answer]) -> Metrics:
    """Return the metrics of each task that has answers, as `task/NAME/reward`, `task/NAME/length` and so on."""
    metrics = {}
    for task, task_answers in by_task(answers).items():
        figures = {"answers": len(task_answers), **answer_metrics(task_answers)}
        rewards = [answer["reward"] for answer in task_answers if answer["reward"] is not None]
        if rewards:
            figures["reward"] = float(np.mean(rewards))
        for name, value in figures.items():
            metrics[f"task/{task}/{name}"] = value
    return metrics
