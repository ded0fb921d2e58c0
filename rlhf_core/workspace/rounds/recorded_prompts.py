"""Chooses the recorded conversations that a round takes as prompts, and the task that they join."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ...config.files import Settings
from ...config.params import NO_REWARD, Params
from ...config.reward_kinds import reward_kind_of
from ...config.round import load_round
from ...config.tasks import Task
from ...datasets.prepared import PreparedSplit
from ...datasets.render.renderer import Renderer, load_tokenizer
from ...errors import RlhfError
from ...feedback.conversations import Conversations, StoredReply, open_conversations
from ...models.files import ModelSource, find_model
from ...rewards.external import open_reward
from ...rewards.interface import RewardInput
from ...rl.reward_inputs import prompt_text, reward_input
from ...rounds.history import read_standing
from ...rounds.human_review import is_waiting
from ...rounds.prompts import PREPARED_PROMPTS, count_fresh, prompts_in_round, used_prompts
from ...stage_inputs.model_locations import SFT_MODEL
from ...stage_inputs.recorded_prompts import NO_RECORDED_PROMPTS, RecordedPrompts, read_recorded_prompts
from ...training.recorded_data import RecordedRows

#: A round chooses among the newest distinct prompts. They are this many times as many as all the prompts that it takes.
WINDOW_FACTOR = 20
#: One user may add this many times the round's size to them. It is above 1, because some prompts prove unusable.
USER_FACTOR = 2
#: A reward is tried on this many recorded replies.
TRIAL_REPLIES = 8


def _newest_distinct(conversations: Conversations, used: set[str], round_size: int) -> list[StoredReply]:
    """Return one reply to each of the newest prompts that are not in `used`. No named user can crowd out the others."""
    replies: dict[str, StoredReply] = {}
    by_user: Counter[bytes | None] = Counter()
    for reply in conversations.newest_first():
        is_new = reply.prompt_id not in used and reply.prompt_id not in replies
        has_enough = reply.user and by_user[reply.user] == USER_FACTOR * round_size
        if is_new and not has_enough:
            replies[reply.prompt_id] = reply
            by_user[reply.user] += 1
        if len(replies) == WINDOW_FACTOR * round_size:
            break
    return list(replies.values())


def _users_in_turn(replies: Iterable[StoredReply]) -> list[str]:
    """Shuffle the replies' ids, with every user's first prompt before anyone's second."""
    turns: Counter[bytes] = Counter()
    ranked = []
    for reply in replies:
        turn = 0
        if reply.user:
            turn = turns[reply.user]
            turns[reply.user] += 1
        ranked.append((turn, reply.prompt_id, reply.id))
    return [reply_id for _, _, reply_id in sorted(ranked)]


def _unused(conversations: Conversations, reply_ids: Iterable[str], used: set[str]) -> tuple[str, ...]:
    entries = (conversations.entry(reply_id) for reply_id in reply_ids)
    return tuple(entry.id for entry in entries if entry and entry.prompt_id not in used)


def _reward_sources(params: Params, task: Task) -> list[str | None]:
    """List the rewards of a task. None stands for the reward model that is trained from the SFT model."""
    sources = [task.reward or params.shared_reward, *(extra.source for extra in params.scoring.extra)]
    return [source for source in sources if source != NO_REWARD]


def _reward_tokenizers(root: Path, params: Params, task: Task) -> list[Any]:
    """Load the tokenizers of the task's reward models that bring a chat template of their own."""
    tokenizers = []
    for source in _reward_sources(params, task):
        if source and reward_kind_of(source) == "model":
            tokenizers.append(load_tokenizer(find_model(root, ModelSource("reward.from", source), "tokenizer")))
    return [tokenizer for tokenizer in tokenizers if tokenizer.chat_template]


def _usable(rows: RecordedRows, reply_ids: Iterable[str], reward_tokenizers: Sequence[Any] = ()) -> Iterator[str]:
    """Yield the ids whose prompts the policy can answer, and the reward models can read."""
    for reply_id in reply_ids:
        record = rows.prompt(reply_id)
        if record is None:
            continue
        answered = [*record.prompt, {"role": "assistant", "content": "An answer."}]
        try:
            for tokenizer in reward_tokenizers:
                tokenizer.apply_chat_template(answered, tools=record.tools, tokenize=False)
        except Exception:  # a template is a program, and may raise anything
            rows.left_out["refused by a reward model's chat template"] += 1
        else:
            yield reply_id


def _trial_inputs(rows: RecordedRows, reply_ids: Sequence[str]) -> list[RewardInput]:
    """Describe recorded replies for a reward. They have no fields."""
    inputs = []
    for reply_id in reply_ids:
        record = rows.prompt(reply_id)
        conversation = rows.conversations.read(reply_id)
        if record and conversation:
            text = conversation.reply["content"]
            ids = rows.renderer.tokenizer.encode(text, add_special_tokens=False)
            rendered = rows.renderer.spell(record.group.prompt)
            inputs.append(reward_input(prompt_text(record), record, text, completion_ids=ids, rendered_prompt=rendered))
    return inputs


def _why_task_cannot_score(root: Path, settings: Settings, task: Task, trial: Sequence[RewardInput]) -> str | None:
    """Say why a task cannot take recorded prompts, or return None if it can. Functions and services are tried."""
    if task.has_episodes:
        return "it plays episodes, and they are single requests"

    gives_scores = []
    for source in _reward_sources(settings.params, task):
        if source is None or reward_kind_of(source) in ("model", "judge"):
            gives_scores.append(True)
            continue
        try:
            with closing(open_reward(root, source, settings.cluster, lambda warning: None)) as reward:
                gives_scores.append(any(score is not None for score in reward(trial)))
        except RlhfError as error:
            return f"they have no fields, and its reward fails on them ({str(error).rstrip('.')})"
    if gives_scores and not any(gives_scores):
        return "they have no fields, and its reward gives them no score"
    return None


def _receiving_task(
    root: Path, settings: Settings, trial: Sequence[RewardInput], warn: Callable[[str], None]
) -> Task | None:
    """Return the task that recorded prompts join: the one that is named, or else the only one that can score them."""
    params = settings.params
    named = params.rounds.recorded_task
    tasks = [task for task in params.tasks_of(params.rounds.candidate) if task.weight and named in (None, task.name)]
    reasons = {task.name: _why_task_cannot_score(root, settings, task, trial) for task in tasks}
    able = [task for task in tasks if reasons[task.name] is None]
    if len(able) == 1:
        return able[0]

    if able:
        names = " or ".join(task.name for task in able)
        warn(f"Recorded prompts are not used until rounds.recorded_task names the task for them: {names}.")
        return None
    for name, reason in reasons.items():
        place = f"the task {name}" if name else "this round"
        warn(f"Recorded prompts cannot join {place}: {reason}.")
    return None


def _shortage(root: Path, params: Params, task: str, used: set[str]) -> int:
    """Count the fresh prompts that a task lacks for this round. RL repeats prompts, so it lacks none."""
    if params.rounds.candidate == "ppo":
        return 0
    fresh = count_fresh(PreparedSplit(root / PREPARED_PROMPTS, "train"), used, task)
    return max(0, prompts_in_round(params, "dpo")[task] - fresh)


def choose_recorded_prompts(
    root: Path, settings: Settings, say: Callable[[str], None], warn: Callable[[str], None]
) -> RecordedPrompts:
    """Choose the next round's recorded prompts. A round that was begun before keeps its own, so that it can resume."""
    params = settings.params
    candidate = params.rounds.candidate
    standing = read_standing(root)
    earlier = NO_RECORDED_PROMPTS
    if load_round(root).number == standing.next_number:
        earlier = read_recorded_prompts(root, candidate)
    if not params.rounds.recorded_share:
        return NO_RECORDED_PROMPTS
    if is_waiting(root):
        return earlier

    used: set[str] = set()
    if candidate == "dpo":
        used = used_prompts(root, standing.first, standing.next_number)
    counts = prompts_in_round(params, candidate)

    with open_conversations(root) as conversations:
        reply_ids = _users_in_turn(_newest_distinct(conversations, used, counts.total()))
        if not reply_ids:
            return NO_RECORDED_PROMPTS
        rows = RecordedRows(root, conversations, Renderer(load_tokenizer(root / SFT_MODEL)), params.data)
        first_ids = list(itertools.islice(_usable(rows, reply_ids), TRIAL_REPLIES))
        if not first_ids:
            warn(f"No recorded prompt can be used.{rows.describe_left_out()}")
            return NO_RECORDED_PROMPTS

        task = _receiving_task(root, settings, _trial_inputs(rows, first_ids), warn)
        if task is None:
            return NO_RECORDED_PROMPTS
        shortage = _shortage(root, params, task.name, used)
        most = max(shortage, math.ceil(params.rounds.recorded_share * counts[task.name]))
        rows.left_out.clear()  # the same prompts are read again
        chosen = _unused(conversations, earlier.reply_ids, used)[:most]
        if not chosen or len(chosen) < shortage:
            usable = _usable(rows, reply_ids, _reward_tokenizers(root, params, task))
            chosen = tuple(itertools.islice(usable, most))

    place = f" as prompts of the task {task.name}" if task.name else " as prompts"
    say(f"The round takes {len(chosen):,} recorded conversations{place}.{rows.describe_left_out()}")
    return RecordedPrompts(task.name, chosen)
