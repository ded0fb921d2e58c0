"""Lays out sampled answers for the rewards: reward models, functions, services and LLM judges."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..datasets.message_text import text_with_tool_calls
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..datasets.rows import Message
from ..rewards.interface import RewardInput
from ..trajectories import Group, Trajectory


@dataclass(frozen=True)
class Scorable:
    """A prompt and its answers, as rewards read them. For an episode, the answer is its last turn.

    Of an episode that branches, rewards read only the last conversation.
    """

    #: What the user asked in the prompt's row.
    question: str
    #: The prompt's messages and fields. For an episode, the messages are all that came before its last turn.
    record: PreparedRow
    group: Group
    #: The group's answers, decoded.
    texts: list[str]
    #: The record for a reward model's own chat template, which may know no tools.
    record_for_models: PreparedRow


def prompt_text(record: PreparedRow) -> str:
    """Return the last thing that the user said."""
    for message in reversed(record.prompt):
        if message["role"] == "user":
            return message["content"]
    return ""


def _plain_role(message: Message) -> str:
    return "assistant" if message["role"] == "assistant" else "user"


def _as_alternating_turns(messages: list[Message]) -> list[Message]:
    """Rewrite a conversation as plain turns of the user and the assistant, after any system prompt."""
    turns = []
    if messages[0]["role"] == "system":
        turns.append(messages[0])
        messages = messages[1:]
    for role, run in itertools.groupby(messages, _plain_role):
        text = "\n\n".join(text_with_tool_calls(message) for message in run)
        turns.append({"role": role, "content": text})
    return turns


def _last_turn(record: PreparedRow, episode: Trajectory) -> Scorable:
    assert episode.transcript
    turn = episode.tokens[episode.last_turn_start :]
    conversation = episode.last_conversation()
    assert conversation.prompt
    earlier = conversation.tokens[: len(conversation.tokens) - len(turn)]
    group = Group(conversation.prompt + earlier.tolist(), [turn])
    history = replace(record, prompt=episode.transcript.messages[:-1], tools=episode.transcript.tools)
    plain_history = replace(history, prompt=_as_alternating_turns(history.prompt), tools=None)
    return Scorable(prompt_text(record), history, group, [episode.text], plain_history)


def scorables(records: Sequence[PreparedRow], samples: Sequence[Sequence[Trajectory]]) -> list[Scorable]:
    """Lay out the answers to these prompts, in order. Failed episodes are left out."""
    laid_out = []
    for record, answers in zip(records, samples, strict=True):
        if answers[0].transcript:
            laid_out += [_last_turn(record, episode) for episode in answers if not episode.has_failed]
        else:
            group = Group(record.group.prompt, [answer.tokens for answer in answers])
            texts = [answer.text for answer in answers]
            laid_out.append(Scorable(prompt_text(record), record, group, texts, record))
    return laid_out


def reward_input(question: str, record: PreparedRow, text: str, **details: Any) -> RewardInput:
    """Describe one answer for a function, a service or a judge."""
    messages = [*record.prompt, {"role": "assistant", "content": text}]
    return RewardInput(question, text, messages, record.fields, **details)


def reward_inputs(answers: Sequence[Scorable], renderer: Renderer, progress: tuple[int, int]) -> list[RewardInput]:
    """Describe each answer for a function, a service or a judge. `progress` is the step, and the number of steps."""
    inputs = []
    for scorable in answers:
        rendered_prompt = renderer.spell(scorable.group.prompt)
        for ids, text in zip(scorable.group.answers, scorable.texts, strict=True):
            last_token = int(ids[-1])
            ending = renderer.spell([last_token]) if last_token in renderer.stop_ids else ""
            described = reward_input(
                scorable.question,
                scorable.record,
                text,
                completion_ids=ids,
                ending=ending,
                rendered_prompt=rendered_prompt,
                progress=progress,
            )
            inputs.append(described)
    return inputs
