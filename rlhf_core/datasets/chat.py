"""Renders conversations to token ids and loss masks, through a chat template or as plain text."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from ..modeling.groups import Group
from ..models.remote_code import code_is_trusted
from .encoding import Encoder

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

_PROBE = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Probe answer"}]
_SET_TEMPLATE = "Set model.chat_template to a Jinja file that does, or model.name to another model"


class Unrenderable(InputError):
    """This model's template, or its lack of one, cannot express a conversation."""


@dataclass(frozen=True)
class RenderedGroup:
    """A group as text. Each answer is a run of (text, trained) pieces, without the final terminator."""

    prompt: str
    answers: list[list[tuple[str, bool]]]


def load_tokenizer(folder: Path | str, chat_template: Path | None = None, *, revision: str = "main") -> Any:
    """Load a model's tokenizer. The Jinja file `chat_template` replaces its template, and is saved with it."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(folder), revision=revision, trust_remote_code=code_is_trusted())
    except Exception as error:  # transformers and tokenizers raise many types, down to plain Exception
        raise InputError(f"Cannot load the tokenizer of {folder}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"Cannot load the tokenizer of {folder}: it has no vocabulary. Is tokenizer.json missing?")
    if chat_template is not None:
        try:
            tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
            rendered = tokenizer.apply_chat_template(_PROBE, tokenize=False)
        except Exception as error:  # a template is a program, and fails as it likes
            raise InputError(f"model.chat_template: cannot use {chat_template}: {first_line(error)}") from None
        if not all(message["content"] in rendered for message in _PROBE):
            raise InputError(f"model.chat_template: {chat_template} does not write out the content of `messages`.")
    return tokenizer


def same_tokens(one: Any, other: Any) -> bool:
    """Whether two tokenizers have the same chat template and the same vocabulary."""
    return one.chat_template == other.chat_template and one.get_vocab() == other.get_vocab()


class Renderer:
    """Turns messages into token ids and loss masks. Every stage uses it, so all see the same tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        self.encoder = Encoder(tokenizer)
        bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
        adds_bos = bos is not None and tokenizer("a")["input_ids"][:1] == [bos]
        #: What the tokenizer puts before a text: BOS or nothing.
        self.bos_ids: list[int] = [bos] if adds_bos else []
        #: What the template writes after an answer, and the token in it that ends the turn.
        self._closing = self._render(_PROBE, None).rpartition(_PROBE[1]["content"])[2] if self.is_chat else ""
        added = tokenizer.added_tokens_decoder
        ends = [i for i in self.encoder.plain([self._closing])[0] if i in added and added[i].content.strip()]
        self._end_of_turn: str | None = added[ends[0]].content if ends else None
        self.stop_ids: list[int] = list(dict.fromkeys(i for i in (*ends[:1], eos) if i is not None))
        if not self.stop_ids:
            raise InputError("The tokenizer has no end-of-sequence token, so an answer could never end.")
        self.terminator: int = self.stop_ids[0]
        self._stop_texts = tuple(tokenizer.convert_ids_to_tokens(self.stop_ids))

    def prompt_ids(self, prompt: list[Message], tools: Tools = None) -> list[int]:
        return self.group(prompt, [], tools).prompt

    def group(self, prompt: list[Message], answers: list[list[Message]], tools: Tools = None) -> Group:
        """Render and tokenise a prompt and its answers, without truncation. Each answer ends with the terminator."""
        return self.encode([self.layout(prompt, answers, tools)])[0]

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

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenise plain texts, adding EOS, and BOS where the model uses one."""
        encoded = self.encoder.continuations([("", self.encoder.escape(text)) for text in texts])
        return [self.bos_ids + ids + self.stop_ids[-1:] for ids in encoded]

    def layout(self, prompt: list[Message], answers: list[list[Message]], tools: Tools = None) -> RenderedGroup:
        """Render a prompt and its answers as text, ready for `encode`. Raises `Unrenderable`."""
        answers = [self._without_stop_text(answer) for answer in answers]
        if not self.is_chat:
            return self._plain_layout(prompt, answers, tools)
        prompt, answers, tools = self.encoder.escape([prompt, answers, tools or None])
        text = self._render(prompt, tools, generation_prompt=True)
        _check_nothing_is_lost(text, prompt, tools)
        return RenderedGroup(text, [self._answer_pieces(text, prompt, answer, tools) for answer in answers])

    def encode(self, layouts: Sequence[RenderedGroup]) -> list[Group]:
        """Tokenise rendered groups in one batch, and build their loss masks."""
        wanted = []
        for layout in layouts:
            wanted.append(("", layout.prompt))
            for pieces in layout.answers:
                before = layout.prompt
                for text, _ in pieces:
                    wanted.append((before, text))
                    before += text
        encoded = iter(self.encoder.continuations(wanted))
        groups = []
        for layout in layouts:
            prompt = self._started(next(encoded))
            answers, masks = [], []
            for pieces in layout.answers:
                ids: list[int] = []
                mask: list[bool] = []
                for _, trained in pieces:
                    ids += next(encoded)
                    mask += [trained] * (len(ids) - len(mask))
                answers.append([*ids, self.terminator])
                masks.append([*mask, True])
            groups.append(Group(prompt, answers, None if all(map(all, masks)) else masks))
        return groups

    def _started(self, ids: list[int]) -> list[int]:
        """Start a prompt with BOS if the model uses one. An empty prompt gets BOS or EOS, so that it has a token."""
        if ids[:1] != self.bos_ids:
            ids = self.bos_ids + ids
        bos = self.tokenizer.bos_token_id if not ids else None
        return ids or [self.stop_ids[-1] if bos is None else bos]

    def _without_stop_text(self, answer: list[Message]) -> list[Message]:
        """Strip a spelled-out stop token from an answer's end. Other tools' data often has one; `encode` adds ours."""
        content = answer[-1]["content"]
        if not content.endswith(self._stop_texts):
            return answer
        stop = next(text for text in self._stop_texts if content.endswith(text))
        return [*answer[:-1], {**answer[-1], "content": content.removesuffix(stop)}]

    def _plain_layout(self, prompt: list[Message], answers: list[list[Message]], tools: Tools) -> RenderedGroup:
        one_turn = [message["role"] for message in prompt] in (["user"], ["system", "user"], ["system"], [])
        if tools or not one_turn or any(len(answer) > 1 or answer[0].get("tool_calls") for answer in answers):
            raise Unrenderable(
                "the model has no chat template, and plain text cannot express several turns or tools. "
                "Set model.chat_template to a Jinja file, or model.name to a chat model"
            )
        text = "\n\n".join(message["content"] for message in prompt)
        if self.bos_ids:
            text = text.removeprefix(self.tokenizer.bos_token)
        pieces = []
        for answer in answers:
            content = answer[0]["content"]
            runs_together = text[-1:].strip() and content[:1].strip()
            pieces.append([(self.encoder.escape(" " + content if runs_together else content), True)])
        return RenderedGroup(self.encoder.escape(text), pieces)

    def _render(self, messages: list[Message], tools: Tools, generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=generation_prompt
            )
        except Exception as error:  # a template is a program, and fails as it likes
            raise Unrenderable(f"the chat template refuses the conversation ({first_line(error)})") from None

    def _answer_pieces(
        self, prompt_text: str, prompt: list[Message], answer: list[Message], tools: Tools
    ) -> list[tuple[str, bool]]:
        """Split an answer into (text, trained) pieces, by cutting the rendered conversation at assistant turns."""
        if answer[-1]["role"] != "assistant":
            raise Unrenderable("an answer must end with a turn of the assistant")
        whole = self._render(prompt + answer, tools)
        borders = [len(prompt_text)]
        for index, message in enumerate(answer):
            last = index == len(answer) - 1
            if message["role"] != "assistant" or (message.get("weight") == 0 and not last):
                continue
            before = self._render(prompt + answer[:index], tools, generation_prompt=True) if index else prompt_text
            if not (whole.startswith(before) and whole.startswith(prompt_text)) or len(before) < borders[-1]:
                raise Unrenderable(
                    "the chat template rewrites earlier text once a turn is added, so training would see other tokens "
                    "than sampling. Set model.chat_template to a Jinja file that only appends"
                )
            through = whole if last else self._render(prompt + answer[: index + 1], tools)
            borders += [len(before), self._turn_end(whole, len(before), through, last)]
            _check_nothing_is_lost(whole[borders[-2] : borders[-1]], [message], None)
        spans = enumerate(itertools.pairwise(borders))
        return [(whole[start:end], index % 2 == 1) for index, (start, end) in spans if end > start]

    def _turn_end(self, whole: str, start: int, through: str, last: bool) -> int:
        """Where the turn at `start` ends: after its terminator or, for the last turn, before it."""
        appended = whole.startswith(through)
        if self._end_of_turn:
            found = through.rfind(self._end_of_turn, start) if appended else whole.find(self._end_of_turn, start)
            if found >= 0:
                return found if last else found + len(self._end_of_turn)
        if not appended:
            raise Unrenderable("the chat template rewrites earlier turns and marks no end to them")
        return max(start, len(through.removesuffix(self._closing)))


def _check_nothing_is_lost(text: str, messages: list[Message], tools: Tools) -> None:
    """Raise `Unrenderable` if `text` lacks the system prompt, tools or tool calls, which many templates skip."""
    for message in messages:
        if any(call["function"]["name"] not in text for call in message.get("tool_calls") or ()):
            raise Unrenderable(f"the chat template does not write out tool calls. {_SET_TEMPLATE}")
        if message["role"] == "system" and not all(word in text for word in message["content"].split()[:8]):
            raise Unrenderable(f"the chat template does not write out the system prompt. {_SET_TEMPLATE}")
    if any(tool.get("function", tool).get("name", "") not in text for tool in tools or ()):
        raise Unrenderable(f"the chat template does not write out the tools. {_SET_TEMPLATE}")
