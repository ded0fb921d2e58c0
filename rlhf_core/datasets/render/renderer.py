"""Renders conversations to token ids and loss masks, through a chat template or as plain text."""

import os
from collections import abc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import InputError, first_line
from ...models.remote_code import code_is_trusted
from ...trajectories import Group
from .chat_template import ANSWER, QUESTION, ChatTemplate, Message, Tools, Unrenderable, reasoning_of, with_defaults
from .encoder import Encoder
from .sequences import ChatSequences, Piece, Sequence
from .stop_tokens import Stops

__all__ = ["Message", "RenderedRow", "Renderer", "Tools", "Unrenderable", "load_tokenizer", "same_tokens"]

EARLIER_TURNS = "have answers of several turns that do not fit one sequence, so DPO compares only their last turns"
NO_TEMPLATE_FOR_REASONING = "lose reasoning, as the model has no chat template. Move it into the answer's text"


@dataclass
class RenderedRow:
    """A row as text. Each of `groups` becomes one `Group`, and has a sequence for each of its answers."""

    groups: list[list[Sequence]]
    #: What was lost or moved, for the user to be told.
    remarks: set[str] = field(default_factory=set)


def load_tokenizer(
    folder: Path | str, chat_template: Path | None = None, template_args: dict[str, Any] | None = None
) -> Any:
    """Load a model's tokenizer. A Jinja file that replaces its template, and arguments for that, are saved with it."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder), trust_remote_code=code_is_trusted())
    except Exception as error:  # transformers and tokenizers raise many types, down to plain Exception
        raise InputError(f"Cannot load the tokenizer of {folder}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"Cannot load the tokenizer of {folder}: it has no vocabulary. Is tokenizer.json missing?")
    if chat_template is not None:
        try:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"model.chat_template: cannot use {chat_template}: {first_line(error)}") from None
    if template_args and isinstance(own := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: with_defaults(text, template_args) for name, text in own.items()}
    elif template_args and own:
        tokenizer.chat_template = with_defaults(own, template_args)
    if chat_template is not None:
        _require_usable(tokenizer, chat_template)
    return tokenizer


def _require_usable(tokenizer: Any, file: Path) -> None:
    try:
        rendered = ChatTemplate(tokenizer).render([QUESTION, ANSWER])
    except Unrenderable as error:
        raise InputError(f"model.chat_template: cannot use {file}: {error}") from None
    if not (QUESTION["content"] in rendered and ANSWER["content"] in rendered):
        raise InputError(f"model.chat_template: {file} does not write out the content of `messages`.")


def unread_arguments(tokenizer: Any, template_args: dict[str, Any]) -> list[str]:
    """Return a warning for each argument given to `load_tokenizer` that the template never mentions."""
    own = tokenizer.chat_template or ""
    texts = own.values() if isinstance(own, dict) else [own]
    template = "".join(text.removeprefix(with_defaults("", template_args)) for text in texts)
    return [f"model.template_args: the chat template reads no `{key}`." for key in template_args if key not in template]


def same_tokens(one: Any, other: Any) -> bool:
    """Whether two tokenizers have the same chat template and the same vocabulary."""
    return one.chat_template == other.chat_template and one.get_vocab() == other.get_vocab()


class Renderer:
    """Turns messages into token ids and loss masks. Every stage uses it, so all see the same tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        template = ChatTemplate(tokenizer) if self.is_chat else None
        self._stops = Stops(tokenizer, template)
        self.stop_ids = self._stops.ids
        self.terminator = self.stop_ids[0]
        self.encoder = Encoder(tokenizer, self._stops.spelled)
        self.chat = ChatSequences(template, self._stops, self.encoder) if template else None
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        adds_bos = bos is not None and tokenizer("a")["input_ids"][:1] == [bos]
        #: What the tokenizer puts before a text: BOS or nothing.
        self.bos_ids: list[int] = [bos] if adds_bos else []
        self._end_of_text: int = self.terminator if eos is None else eos

    def prompt_ids(self, prompt: list[Message], tools: Tools = None) -> list[int]:
        return self.group(prompt, [], tools).prompt

    def group(self, prompt: list[Message], answers: list[list[Message]], tools: Tools = None) -> Group:
        """Render and tokenise a prompt and its answers, without truncation. Of several sequences, gives the last."""
        return self.encode(self.layout(prompt, answers, tools).groups)[-1]

    def decode(self, answer_ids: list[int]) -> str:
        ids = [token for token in answer_ids if token not in self.stop_ids]
        if self.is_chat:
            return self.spell(ids)
        # The answer continues its prompt, and SentencePiece would drop the space that it starts with.
        anchor = self.encoder.plain(["a"])[0]
        return self.spell(anchor + ids)[len(self.spell(anchor)) :]

    def spell(self, ids: list[int]) -> str:
        """Decode token ids, control tokens included."""
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def documents(self, texts: abc.Sequence[str]) -> list[list[int]]:
        """Tokenise plain texts, adding EOS, and BOS where the model uses one."""
        encoded = self.encoder.continuations([("", self.encoder.escape(text)) for text in texts])
        return [[*self.bos_ids, *ids, self._end_of_text] for ids in encoded]

    def layout(self, prompt: list[Message], answers: list[list[Message]], tools: Tools = None) -> RenderedRow:
        """Render a prompt and its answers as text, ready for `encode`. Raises `Unrenderable`."""
        answers = [[self._without_stop_text(message) for message in answer] for answer in answers]
        if self.chat is None:
            return self._plain_layout(prompt, answers, tools)
        remarks: set[str] = set()
        opening = self.chat.opening(prompt, tools or None, remarks)
        if not answers:
            return RenderedRow([[Sequence(opening.prompt, len(prompt), len(prompt))]], remarks)
        laid_out = [self.chat.of(opening, answer, remarks) for answer in answers]
        if len(answers) == 1:
            return RenderedRow([[sequence] for sequence in laid_out[0]], remarks)
        # Answers that are compared need one sequence each. The last holds the whole conversation.
        if any(len(sequences) > 1 for sequences in laid_out):
            remarks.add(EARLIER_TURNS)
        return RenderedRow([[sequences[-1] for sequences in laid_out]], remarks)

    def encode(self, groups: abc.Sequence[list[Sequence]]) -> list[Group]:
        """Tokenise rendered groups in one batch, and build their loss masks."""
        wanted = []
        for sequence in (sequence for group in groups for sequence in group):
            wanted.append(("", sequence.prompt))
            before = sequence.prompt
            for piece in sequence.pieces:
                wanted.append((before, piece.text))
                before += piece.text + self.encoder.spelling(piece.stop)
        encoded = iter(self.encoder.continuations(wanted))
        return [_joined([self._tokens(sequence, encoded) for sequence in group]) for group in groups]

    def _tokens(self, sequence: Sequence, encoded: abc.Iterator[list[int]]) -> tuple[list[int], list[int], list[bool]]:
        """Put a sequence together from its next parts in `encoded`: its prompt, its answer and the answer's mask."""
        prompt = self._started(next(encoded))
        answer: list[int] = []
        mask: list[bool] = []
        for piece in sequence.pieces:
            ids = next(encoded) if piece.stop is None else [*next(encoded), piece.stop]
            answer += ids
            mask += [piece.stop is not None] * len(ids)
        return prompt, answer, mask

    def _started(self, ids: list[int]) -> list[int]:
        """Start a prompt with BOS if the model uses one. An empty prompt gets BOS or EOS, so that it has a token."""
        if ids[:1] != self.bos_ids:
            ids = self.bos_ids + ids
        bos = self.tokenizer.bos_token_id if not ids else None
        return ids or [self._end_of_text if bos is None else bos]

    def _without_stop_text(self, message: Message) -> Message:
        """Strip a spelled-out stop token from a turn's end. Other tools' data often has one; `encode` adds ours."""
        stop = next((text for text in self._stops.spelled if message["content"].endswith(text)), None)
        if stop is None or message["role"] != "assistant":
            return message
        return {**message, "content": message["content"].removesuffix(stop)}

    def _plain_layout(self, prompt: list[Message], answers: list[list[Message]], tools: Tools) -> RenderedRow:
        one_turn = [message["role"] for message in prompt] in (["user"], ["system", "user"], ["system"], [])
        if tools or not one_turn or any(len(answer) > 1 or answer[0].get("tool_calls") for answer in answers):
            raise Unrenderable(
                "the model has no chat template, and plain text cannot express several turns or tools. "
                "Set model.chat_template to a Jinja file, or model.name to a chat model"
            )
        text = "\n\n".join(message["content"] for message in prompt)
        if self.bos_ids:
            text = text.removeprefix(self.tokenizer.bos_token)
        text = self.encoder.escape(text)
        sequences = []
        for (message,) in answers:
            runs_together = text[-1:].strip() and message["content"][:1].strip()
            said = self.encoder.escape(" " + message["content"] if runs_together else message["content"])
            sequences.append(Sequence(text, len(prompt), len(prompt) + 1, [Piece(said, self.terminator)]))
        remarks = {NO_TEMPLATE_FOR_REASONING for (message,) in answers if reasoning_of(message)}
        return RenderedRow([sequences or [Sequence(text, len(prompt), len(prompt))]], remarks)


def _joined(sequences: list[tuple[list[int], list[int], list[bool]]]) -> Group:
    """Make one group of sequences. Its prompt is the start that theirs share, and the rest of each is not trained."""
    prompts = [prompt for prompt, _, _ in sequences]
    shared = prompts[0] if len(prompts) == 1 else list(os.path.commonprefix(prompts))  # noqa: RUF071 (of lists)
    if not shared:
        raise InputError("The chat template starts the two conversations of a pair with different tokens.")
    answers = [prompt[len(shared) :] + answer for prompt, answer, _ in sequences if answer]
    masks = [[False] * (len(prompt) - len(shared)) + mask for prompt, _, mask in sequences if mask]
    return Group(shared, answers, None if all(map(all, masks)) else masks)
