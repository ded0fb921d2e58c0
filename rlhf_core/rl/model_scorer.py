"""Scores answers with a reward model or a classifier, whatever its tokenizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cluster.worker_group import Pending
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer, load_tokenizer, same_tokens
from ..datasets.rows import Message
from ..errors import InputError
from ..rewards.heads import RewardModel, convert_reward_model, inspect_reward_model
from ..stage_inputs.context import Context
from ..trajectories import Group
from ..workers.remote import WorkerSpec
from ..workers.specs import AnswerOutput, ClassifierSpec
from .reward_inputs import Scorable


def label_index(model: RewardModel, label: str | None, where: str) -> int | None:
    """Return the position of a classifier's label. A model that gives one score has none."""
    labels = [str(name) for _, name in sorted(model.config.id2label.items())]
    if label is None:
        if model.head is None and len(labels) > 1:
            raise InputError(
                f"{where}: it has the labels {', '.join(labels)}, and not one score. Only a judge takes a label."
            )
        return None
    if label not in labels or len(labels) < 2:
        raise InputError(f"{where}: it has no label {label}. Its labels are {', '.join(labels)}.")
    return labels.index(label)


def _prompt_as_text(record: PreparedRow) -> str:
    return "\n\n".join(message["content"] for message in record.prompt)


def _with_shared_prefix(rows: list[list[int]]) -> Group:
    """Make a group whose prompt is what all rows begin with. Each answer keeps at least one token."""
    most = min(len(row) for row in rows) - 1
    shared = 0
    while shared < most and all(row[shared] == rows[0][shared] for row in rows):
        shared += 1
    return Group(rows[0][:shared], [row[shared:] for row in rows])


def _scores_of(outputs: list[list[AnswerOutput]]) -> list[Any]:
    return [output.score for group in outputs for output in group]


class ModelScorer:
    """The driver's side of one reward model. Its workers run on the `reward` role's devices."""

    def __init__(
        self, context: Context, name: str, folder: Path, policy_renderer: Renderer, label: str | None = None
    ) -> None:
        model = inspect_reward_model(folder, name)
        self.name = name
        self.policy_renderer = policy_renderer
        self.config = model.config
        self.tokenizer = load_tokenizer(folder)
        if model.is_foreign:
            folder = context.folder(f".converted/{name}")
            convert_reward_model(model, folder)

        self.is_decoder = model.head is not None
        # Our models, and those of the other RLHF tools, read the score at the answer's terminator.
        self.reads_terminator = hasattr(model.config, "reward_mean") or not self.tokenizer.chat_template
        self.shares_tokens = self.is_decoder and same_tokens(self.tokenizer, policy_renderer.tokenizer)

        self.spec: WorkerSpec
        if self.is_decoder:
            self.renderer = Renderer(self.tokenizer)
            self.spec = context.spec_of(context.uses[name], folder)
        else:
            layout = context.cluster.roles.reward.layout()
            self.spec = ClassifierSpec(context.share(folder), layout, label_index(model, label, name))

    def score(self, models: Mapping[str, Any], answers: Sequence[Scorable]) -> Pending[list[float]]:
        """Start to score each answer."""
        model = models[self.name]
        if self.is_decoder:
            groups = [self._within_positions(self._tokens(scorable)) for scorable in answers]
            return model.infer(groups).then(_scores_of)

        texts: list[tuple[str, ...]] = []
        for scorable in answers:
            prompt = _prompt_as_text(scorable.record_for_models)
            for answer in scorable.texts:
                if self.policy_renderer.is_chat:
                    texts.append((prompt, answer))
                else:  # a base model continues its prompt, so the two are one text
                    texts.append((prompt + answer,))
        return model.score(texts)

    def _tokens(self, scorable: Scorable) -> Group:
        """Return the prompt and its answers in the reward model's tokens."""
        if self.shares_tokens and self.reads_terminator:
            return Group(scorable.group.prompt, [self._terminated(ids) for ids in scorable.group.answers])

        answers = [[{"role": "assistant", "content": text}] for text in scorable.texts]
        if self.reads_terminator:
            return self._rendered_as_in_training(scorable.record_for_models, answers)
        return self._rendered_by_template(scorable.record_for_models, answers)

    def _terminated(self, ids: np.ndarray) -> np.ndarray:
        """Add the terminator to an answer that was cut off, since that is where the model learnt to score."""
        if int(ids[-1]) in self.policy_renderer.stop_ids:
            return ids
        return np.append(ids, np.int32(self.policy_renderer.terminator))

    def _rendered_as_in_training(self, record: PreparedRow, answers: list[list[Message]]) -> Group:
        if self.renderer.is_chat:
            return self.renderer.group(record.prompt, answers, record.tools)
        prompt = record.prompt
        if len(prompt) > 1:
            prompt = [{"role": "user", "content": _prompt_as_text(record)}]
        return self.renderer.group(prompt, answers, None)

    def _rendered_by_template(self, record: PreparedRow, answers: list[list[Message]]) -> Group:
        """Render whole conversations, as a plain sequence classifier from the hub is given them."""
        rows = []
        for answer in answers:
            text = self.tokenizer.apply_chat_template(record.prompt + answer, tools=record.tools, tokenize=False)
            ids = self.tokenizer(text, add_special_tokens=False)["input_ids"]
            while ids[-1] == self.config.pad_token_id:  # the model's own forward pass skips these too
                ids.pop()
            rows.append(ids)
        return _with_shared_prefix(rows)

    def _within_positions(self, group: Group) -> Group:
        """Cut a group from the left, if the model has a fixed number of absolute positions."""
        config = self.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        if limit is None or getattr(config, "rope_parameters", None):
            return group
        answers = [ids[-(limit - 1) :] for ids in group.answers]
        room_for_prompt = limit - max(len(ids) for ids in answers)
        return Group(group.prompt[-room_for_prompt:], answers)
