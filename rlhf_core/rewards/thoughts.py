"""Taking a model's thoughts out of its text, whichever tags its family puts around them."""

import re

_NAME = r"(?:\w{1,12}[:_])?(?:think|thinking|thoughts?|reasoning|scratchpad|monologue)"
_OPENINGS = (
    rf"<{_NAME}>",
    rf"\[{_NAME}\]",
    "◁think▷",
    r"<\|(?:begin_of_thought|start_thinking|inner_prefix)\|>",
    "<start_working_out>",
    r"<\|channel>thought",
    r"<\|channel\|>(?:analysis|commentary)",
)
_CLOSINGS = (
    rf"</{_NAME}>",
    rf"\[/{_NAME}\]",
    "◁/think▷",
    r"<\|(?:end_of_thought|end_thinking|inner_suffix)\|>",
    "<end_working_out>",
    r"<channel\|>",
    r"<\|channel\|>final[^\n]{0,30}?<\|message\|>",
    "assistantfinal",  # what is left of the line above when a server drops control tokens
)
_TAG = re.compile(f"(?P<opening>{'|'.join(_OPENINGS)})|{'|'.join(_CLOSINGS)}", re.IGNORECASE)
#: How much of the text on each side of a tag shows how it is used.
_CONTEXT = 40


def opens_thought(prompt: str) -> bool:
    """Whether a rendered prompt ends with an opening tag, so that the answer begins inside a thought."""
    end = prompt.rstrip().removesuffix("<|message|>")[-_CONTEXT:]
    return any(tag["opening"] and tag.end() == len(end) for tag in _TAG.finditer(end))


def _is_mentioned(tag: re.Match[str]) -> bool:
    """Whether a tag is spoken of and not used, as in "it leaves a stray <think> tag"."""
    before = tag.string[max(0, tag.start() - _CONTEXT) : tag.start()]
    after = tag.string[tag.end() : tag.end() + _CONTEXT]
    if tag["opening"]:
        return bool(before.rpartition("\n")[2].strip())
    is_quoted = before.endswith(("`", '"', "'", "(")) and after.startswith(("`", '"', "'", ")"))
    is_in_sentence = re.search(r"[^\W\d] \Z|\.\.\.\Z", before) and re.match(r" [a-z]|[.,;:\"]|\Z", after)
    return bool(is_quoted or is_in_sentence)


def without_thoughts(text: str, starts_inside: bool = False, may_mention_tags: bool = False) -> tuple[str, bool]:
    """Return what a text says outside its thoughts, and whether it ends inside one.

    A closing tag with no opening ends a thought that the template began. A judge `may_mention_tags` that it has seen.
    """
    said: list[str] = []
    is_inside = starts_inside
    position = 0
    for tag in _TAG.finditer(text):
        if may_mention_tags and _is_mentioned(tag):
            continue
        if not is_inside and tag["opening"]:
            said.append(text[position : tag.start()])
        elif not is_inside:
            said.clear()
        is_inside = bool(tag["opening"])
        position = tag.end()
    if not is_inside:
        said.append(text[position:])
    return "\n".join(said).strip(), is_inside
