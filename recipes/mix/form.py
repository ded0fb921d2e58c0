"""A rule of form as a reward: the answer is one short, finished sentence that uses a given word."""

import re

FEWEST_WORDS = 3
MOST_WORDS = 8


def follows_the_rule(completion: str, word: str) -> bool:
    words = re.findall(r"[a-z']+", completion.lower())
    is_one_sentence = re.fullmatch(r"[A-Z][^.!?\n]*[.!]", completion.strip()) is not None
    return is_one_sentence and word in words and FEWEST_WORDS <= len(words) <= MOST_WORDS


def short_sentence(completions: list[str], word: list[str]) -> list[float]:
    """Give 1 to each answer that follows the rule. `word` is a field of the task's rows."""
    return [float(follows_the_rule(*pair)) for pair in zip(completions, word, strict=True)]
