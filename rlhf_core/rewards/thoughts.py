"""Removes a model's reasoning from its text, whichever tags its model family puts around that."""

import re
from dataclasses import dataclass

#: The word inside a tag, such as "think", "reasoning" or "seed:think".
_TAG_NAME = r"(?:\w{1,12}[:_])?(?:think|thinking|thoughts?|reasoning|scratchpad|monologue)"
_OPENING_TAGS = (
    rf"<{_TAG_NAME}>",
    rf"\[{_TAG_NAME}\]",
    "◁think▷",
    r"<\|(?:begin_of_thought|start_thinking|inner_prefix)\|>",
    "<start_working_out>",
    r"<\|channel>thought",
    r"<\|channel\|>(?:analysis|commentary)",
)
_CLOSING_TAGS = (
    rf"</{_TAG_NAME}>",
    rf"\[/{_TAG_NAME}\]",
    "◁/think▷",
    r"<\|(?:end_of_thought|end_thinking|inner_suffix)\|>",
    "<end_working_out>",
    r"<channel\|>",
    r"<\|channel\|>final[^\n]{0,30}?<\|message\|>",
    "assistantfinal",  # what is left of the line above when a server drops control tokens
)
_TAG = re.compile(f"(?P<opening>{'|'.join(_OPENING_TAGS)})|{'|'.join(_CLOSING_TAGS)}", re.IGNORECASE)
#: This many characters on each side of a tag are read to see how it is used.
_CONTEXT_CHARACTERS = 40


@dataclass(frozen=True)
class VisibleText:
    """What a model wrote outside its thoughts."""

    text: str
    #: Whether the model's last thought was never closed.
    ends_inside_thought: bool


def opens_thought(prompt: str) -> bool:
    """Return whether a rendered prompt ends with an opening tag, so that the answer begins inside a thought."""
    ending = prompt.rstrip().removesuffix("<|message|>")[-_CONTEXT_CHARACTERS:]
    return any(tag["opening"] and tag.end() == len(ending) for tag in _TAG.finditer(ending))


def _is_only_mentioned(tag: re.Match[str]) -> bool:
    """Return whether a tag is part of a sentence, as in "it leaves a stray <think> tag"."""
    before = tag.string[max(0, tag.start() - _CONTEXT_CHARACTERS) : tag.start()]
    after = tag.string[tag.end() : tag.end() + _CONTEXT_CHARACTERS]
    if tag["opening"]:
        # A real opening tag starts its line.
        before_on_line = before.rpartition("\n")[2]
        return bool(before_on_line.strip())

    if before.endswith(("`", '"', "'", "(")) and after.startswith(("`", '"', "'", ")")):
        return True
    follows_a_word = re.search(r"[^\W\d] \Z|\.\.\.\Z", before)
    sentence_goes_on = re.match(r" [a-z]|[.,;:\"]|\Z", after)
    return bool(follows_a_word and sentence_goes_on)


def without_thoughts(text: str, starts_inside: bool = False, may_mention_tags: bool = False) -> VisibleText:
    """Remove the thoughts from a text.

    Pass `may_mention_tags` for an LLM judge's reply, which may talk about the tags in the answer that it has read.
    """
    visible_parts: list[str] = []
    is_inside = starts_inside
    position = 0
    for tag in _TAG.finditer(text):
        if may_mention_tags and _is_only_mentioned(tag):
            continue
        is_opening = bool(tag["opening"])
        if not is_inside:
            if is_opening:
                visible_parts.append(text[position : tag.start()])
            else:
                # A closing tag with no opening tag ends a thought that the template began.
                visible_parts.clear()
        is_inside = is_opening
        position = tag.end()

    if not is_inside:
        visible_parts.append(text[position:])
    return VisibleText("\n".join(visible_parts).strip(), ends_inside_thought=is_inside)
