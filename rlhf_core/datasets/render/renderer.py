"""Loads a tokenizer, and renders conversations to token ids and loss masks, by its chat template or as plain text."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, first_line
from ...models.remote_code import code_is_trusted
from ...trajectories import Group
from ..rows import Message, Tools
from .chat_template import PROBE_ANSWER, PROBE_QUESTION, ChatTemplate, Unrenderable, reasoning_of, with_defaults
from .encoder import Encoder
from .sequences import ChatSequences, TextPiece, TextSequence
from .stop_tokens import StopTokens

# Remarks that the user is warned of, like those in `sequences`.
EARLIER_TURNS = "have answers of several turns that do not fit one sequence, so DPO compares only their last turns"
NO_TEMPLATE_FOR_REASONING = "lose reasoning, as the model has no chat template. Move it into the answer's text"

#: The roles of the prompts that plain text can express.
_PLAIN_PROMPT_ROLES: tuple[list[str], ...] = (["user"], ["system", "user"], ["system"], [])


@dataclass
class RenderedRow:
    """A row as text, ready for `Renderer.encode`."""

    #: Each becomes one `Group`, and has a sequence for each of its answers.
    groups: list[list[TextSequence]]
    #: What was lost or moved, for the user to be told.
    remarks: set[str] = field(default_factory=set)


class _EncodedSequence(NamedTuple):
    prompt: list[int]
    answer: list[int]
    #: For each token of the answer, whether it is trained.
    loss_mask: list[bool]


class Renderer:
    """Turns messages into token ids and loss masks. Every stage uses it, so all see the same tokens.

    `group` does all of it for one row. For many rows, call `layout` on each and then `encode` on all at once.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        template = ChatTemplate(tokenizer) if self.is_chat else None

        self._stops = StopTokens(tokenizer, template)
        #: Every token that stops sampling.
        self.stop_ids = self._stops.ids
        #: The token that ends an ordinary answer.
        self.terminator = self.stop_ids[0]
        self._end_of_text: int = self.terminator if tokenizer.eos_token_id is None else tokenizer.eos_token_id

        self.encoder = Encoder(tokenizer, self._stops.spelled)
        self.chat = ChatSequences(template, self._stops, self.encoder) if template else None

        #: What the tokenizer puts before a text: BOS or nothing.
        self.bos_ids: list[int] = []
        bos = tokenizer.bos_token_id
        if bos is not None and tokenizer("a")["input_ids"][:1] == [bos]:
            self.bos_ids = [bos]

    def prompt_ids(self, prompt: list[Message], tools: Tools = None) -> list[int]:
        """Return the token ids that ask the model to answer a prompt."""
        return self.group(prompt, [], tools).prompt

    def group(self, prompt: list[Message], answers: list[list[Message]], tools: Tools = None) -> Group:
        """Render and tokenise a prompt and its answers, without truncation. Of several sequences, return the last."""
        rendered = self.layout(prompt, answers, tools)
        return self.encode(rendered.groups)[-1]

    def decode(self, answer_ids: list[int]) -> str:
        """Return the text of a sampled answer, without its stop tokens."""
        ids = [token for token in answer_ids if token not in self.stop_ids]
        if self.is_chat:
            return self.spell(ids)
        # The answer continues its prompt, and SentencePiece would drop the space that it starts with.
        (anchor,) = self.encoder.plain(["a"])
        anchor_length = len(self.spell(anchor))
        return self.spell(anchor + ids)[anchor_length:]

    def spell(self, ids: list[int]) -> str:
        """Decode token ids, control tokens included."""
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise plain texts, adding EOS, and BOS where the model uses one."""
        encoded = self.encoder.continuations([("", self.encoder.escape(text)) for text in texts])
        return [[*self.bos_ids, *ids, self._end_of_text] for ids in encoded]

    def layout(self, prompt: list[Message], answers: list[list[Message]], tools: Tools = None) -> RenderedRow:
        """Render a prompt and its answers as text. Raises `Unrenderable`."""
        answers = [self._without_spelled_stops(answer) for answer in answers]
        if self.chat is None:
            return self._plain_layout(prompt, answers, tools)

        remarks: set[str] = set()
        opening = self.chat.opening(prompt, tools or None, remarks)
        if not answers:
            return RenderedRow([[TextSequence(opening.prompt, len(prompt), len(prompt))]], remarks)

        sequences_by_answer = [self.chat.lay_out_answer(opening, answer, remarks) for answer in answers]
        if len(answers) == 1:
            return RenderedRow([[sequence] for sequence in sequences_by_answer[0]], remarks)

        # Answers that are compared need one sequence each. The last holds the whole conversation.
        if any(len(sequences) > 1 for sequences in sequences_by_answer):
            remarks.add(EARLIER_TURNS)
        last_sequences = [sequences[-1] for sequences in sequences_by_answer]
        return RenderedRow([last_sequences], remarks)

    def encode(self, groups: Sequence[list[TextSequence]]) -> list[Group]:
        """Tokenise rendered groups in one batch, and build their loss masks."""
        texts = []
        for sequences in groups:
            for sequence in sequences:
                texts += self._texts_to_encode(sequence)
        encoded_texts = iter(self.encoder.continuations(texts))

        encoded_groups = []
        for sequences in groups:
            encoded_sequences = [self._assemble(sequence, encoded_texts) for sequence in sequences]
            encoded_groups.append(_group_of(encoded_sequences))
        return encoded_groups

    def _texts_to_encode(self, sequence: TextSequence) -> list[tuple[str, str]]:
        """Return a sequence's prompt and then each of its pieces, as (text before, text)."""
        texts = [("", sequence.prompt)]
        before = sequence.prompt
        for piece in sequence.pieces:
            texts.append((before, piece.text))
            before += piece.text + self.encoder.spelling(piece.stop)
        return texts

    def _assemble(self, sequence: TextSequence, encoded_texts: Iterator[list[int]]) -> _EncodedSequence:
        """Put a sequence together from the next of `encoded_texts`, in the order of `_texts_to_encode`."""
        prompt = self._with_first_token(next(encoded_texts))
        answer: list[int] = []
        loss_mask: list[bool] = []
        for piece in sequence.pieces:
            ids = next(encoded_texts)
            if piece.stop is None:
                answer += ids
                loss_mask += [False] * len(ids)
            else:
                answer += [*ids, piece.stop]
                loss_mask += [True] * (len(ids) + 1)
        return _EncodedSequence(prompt, answer, loss_mask)

    def _with_first_token(self, prompt: list[int]) -> list[int]:
        """Start a prompt with BOS if the model uses one. An empty prompt gets BOS or EOS, so that it has a token."""
        if prompt[:1] != self.bos_ids:
            prompt = self.bos_ids + prompt
        if prompt:
            return prompt
        if self.tokenizer.bos_token_id is not None:
            return [self.tokenizer.bos_token_id]
        return [self._end_of_text]

    def _without_spelled_stops(self, answer: list[Message]) -> list[Message]:
        """Strip a spelled-out stop token from each turn's end. Other tools' data often has one; `encode` adds ours."""
        stripped = []
        for message in answer:
            for stop in self._stops.spelled:
                if message["role"] == "assistant" and message["content"].endswith(stop):
                    message = {**message, "content": message["content"].removesuffix(stop)}
                    break
            stripped.append(message)
        return stripped

    def _plain_layout(self, prompt: list[Message], answers: list[list[Message]], tools: Tools) -> RenderedRow:
        """Lay a row out for a model without a chat template: the answer's text simply follows the prompt's."""
        is_plain_prompt = [message["role"] for message in prompt] in _PLAIN_PROMPT_ROLES
        if tools or not is_plain_prompt or any(len(answer) > 1 or answer[0].get("tool_calls") for answer in answers):
            raise Unrenderable(
                "the model has no chat template, and plain text cannot express several turns or tools. "
                "Set model.chat_template to a Jinja file, or model.name to a chat model"
            )

        prompt_text = "\n\n".join(message["content"] for message in prompt)
        if self.bos_ids:
            prompt_text = prompt_text.removeprefix(self.tokenizer.bos_token)
        prompt_text = self.encoder.escape(prompt_text)
        if not answers:
            return RenderedRow([[TextSequence(prompt_text, len(prompt), len(prompt))]])

        sequences = []
        remarks = set()
        for (message,) in answers:
            answer_text = message["content"]
            if prompt_text[-1:].strip() and answer_text[:1].strip():  # the two would run together
                answer_text = " " + answer_text
            piece = TextPiece(self.encoder.escape(answer_text), self.terminator)
            sequences.append(TextSequence(prompt_text, len(prompt), len(prompt) + 1, [piece]))
            if reasoning_of(message):
                remarks.add(NO_TEMPLATE_FOR_REASONING)
        return RenderedRow([sequences], remarks)


def masked_group(prompt: list[int], answers: list[list[int]], loss_masks: list[list[bool]]) -> Group:
    """Make a group, which stores its loss masks only if some token of an answer is not trained."""
    if all(all(mask) for mask in loss_masks):
        return Group(prompt, answers, None)
    return Group(prompt, answers, loss_masks)


def _group_of(sequences: list[_EncodedSequence]) -> Group:
    """Make one group of sequences. Its prompt is the start that their prompts share; the rest of each is untrained."""
    prompts = [sequence.prompt for sequence in sequences]
    shared_prompt = prompts[0]
    if len(prompts) > 1:
        shared_prompt = list(os.path.commonprefix(prompts))  # noqa: RUF071 (of lists)
    if not shared_prompt:
        raise InputError("The chat template starts the two conversations of a pair with different tokens.")

    answers = []
    loss_masks = []
    for sequence in sequences:
        if sequence.answer:
            rest_of_prompt = sequence.prompt[len(shared_prompt) :]
            answers.append(rest_of_prompt + sequence.answer)
            loss_masks.append([False] * len(rest_of_prompt) + sequence.loss_mask)
    return masked_group(shared_prompt, answers, loss_masks)


def load_tokenizer(
    folder: Path | str, chat_template: Path | None = None, template_args: dict[str, Any] | None = None
) -> Any:
    """Load a model's tokenizer.

    `chat_template` is a Jinja file that replaces its template, and `template_args` are defaults for the template's
    variables. Both become part of the tokenizer, and so are saved with it.
    """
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
    if template_args:
        _set_template_defaults(tokenizer, template_args)
    if chat_template is not None:
        _require_usable_template(tokenizer, chat_template)
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer without a subfolder, since only the files at the top of a model's folder reach other nodes.

    `transformers` would put a second template, such as one for tools, into a subfolder.
    """
    has_several_templates = isinstance(tokenizer.chat_template, dict)
    tokenizer.save_pretrained(folder, save_jinja_files=not has_several_templates)


def _set_template_defaults(tokenizer: Any, template_args: dict[str, Any]) -> None:
    template = tokenizer.chat_template
    if isinstance(template, dict):  # several templates, by name
        tokenizer.chat_template = {name: with_defaults(text, template_args) for name, text in template.items()}
    elif template:
        tokenizer.chat_template = with_defaults(template, template_args)


def _require_usable_template(tokenizer: Any, file: Path) -> None:
    try:
        rendered = ChatTemplate(tokenizer).render([PROBE_QUESTION, PROBE_ANSWER])
    except Unrenderable as error:
        raise InputError(f"model.chat_template: cannot use {file}: {error}") from None
    if PROBE_QUESTION["content"] not in rendered or PROBE_ANSWER["content"] not in rendered:
        raise InputError(f"model.chat_template: {file} does not write out the content of `messages`.")


def unread_arguments(tokenizer: Any, template_args: dict[str, Any]) -> list[str]:
    """Return a warning for each argument given to `load_tokenizer` that the template never mentions."""
    template = tokenizer.chat_template or ""
    texts = template.values() if isinstance(template, dict) else [template]
    defaults = with_defaults("", template_args)  # `load_tokenizer` added these lines, and they mention every argument
    original = "".join(text.removeprefix(defaults) for text in texts)
    return [f"model.template_args: the chat template reads no `{key}`." for key in template_args if key not in original]


def same_tokens(one: Any, other: Any) -> bool:
    """Check whether two tokenizers have the same chat template and the same vocabulary."""
    return one.chat_template == other.chat_template and one.get_vocab() == other.get_vocab()
