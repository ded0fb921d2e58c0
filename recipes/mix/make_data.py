"""Write the SFT rows and the prompts of three tasks into data/raw, beside this file.

The SFT rows show only how to call the calculator, on questions that name the operation. RL has to teach the rest.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from calculator import calculate

Row = dict[str, Any]

DEMONSTRATIONS = 112
PROMPTS = 600
PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
SCHEMA = {"type": "function", "function": {"name": "calculate", "description": "Do one sum.", "parameters": PARAMETERS}}
THINGS = ("apples", "books", "coins", "nails", "stamps", "tiles", "bricks", "cards")
NAMES = {"+": ("sum", "addition"), "-": ("difference", "subtraction"), "*": ("product", "multiplication")}
LESSONS = (
    "What is the {name} of {a} and {b}?",
    "I count {a} {things} here and {b} there. Work out the {name}.",
    "Do the {name}. We had {a} {things} at first, and the other number is {b}. What comes out?",
    "A list names {a} {things} and then {b} people. How many is the {name}?",
    "{a} {things} stand beside {b} crates in a yard. Find their {name}.",
)
STORIES = {
    "+": (
        "A shop has {a} {things} and gets {b} more. How many are there now?",
        "One bag holds {a} {things} and another {b}. How many is that together?",
    ),
    "-": (
        "A shop has {a} {things} and sells {b}. How many are left?",
        "Of {a} {things}, {b} are lost. How many remain?",
    ),
    "*": (
        "There are {a} boxes with {b} {things} in each. How many is that?",
        "A mill makes {a} {things} a day. How many does it make in {b} days?",
    ),
}
ADJECTIVES = "old new small big red green quiet busy dark bright cold warm strange famous lonely"
NOUNS = """
    river city garden house forest road bridge train boat kitchen school market island castle village mountain lake
    beach farm library horse dog cat bird tree car window door room street park shop tower field cave hotel lamp
    chair table clock
"""


def draw_sum(chance: random.Random) -> tuple[int, str, int]:
    return chance.randint(130, 999), chance.choice("+-*"), chance.randint(12, 99)


def demonstration(chance: random.Random) -> Row:
    a, sign, b = draw_sum(chance)
    expression = f"{a} {sign} {b}"
    question = chance.choice(LESSONS).format(a=a, b=b, name=chance.choice(NAMES[sign]), things=chance.choice(THINGS))
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": calculate(expression)},
        {"role": "assistant", "content": calculate(expression)},
    ]
    return {"messages": messages, "tools": [SCHEMA]}


def story(chance: random.Random) -> Row:
    """A word problem whose numbers are too large for the model to work out by itself."""
    a, sign, b = draw_sum(chance)
    text = chance.choice(STORIES[sign]).format(a=a, b=b, things=chance.choice(THINGS))
    return {"prompt": text, "answer": calculate(f"{a} {sign} {b}")}


def sums(chance: random.Random) -> list[Row]:
    pairs = chance.sample(list(itertools.product(range(2, 30), repeat=2)), PROMPTS)
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]


def sentences(chance: random.Random) -> list[Row]:
    pairs = chance.sample(list(itertools.product(ADJECTIVES.split(), NOUNS.split())), PROMPTS)
    request = "Write one sentence of at most eight words about the {} {}."
    return [{"prompt": request.format(adjective, noun), "word": noun} for adjective, noun in pairs]


def main() -> None:
    chance = random.Random(0)
    files = {
        "sft/calls.jsonl": [demonstration(chance) for _ in range(DEMONSTRATIONS)],
        "prompts/sums.jsonl": sums(chance),
        "prompts/sentences.jsonl": sentences(chance),
        "prompts/stories.jsonl": [story(chance) for _ in range(PROMPTS)],
    }
    for name, rows in files.items():
        file = Path(__file__).parent / "data/raw" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
