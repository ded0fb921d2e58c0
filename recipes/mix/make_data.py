"""Write the SFT rows and the prompts of three tasks into data/raw, beside this file.

The SFT rows are on other questions than the tasks. They show how to call the calculator, how to answer with a number,
and sentences of any length. That leaves each task sometimes solved, which is what RL needs.
"""

import itertools
import json
import random
from pathlib import Path
from typing import Any

from calculator import calculate

Row = dict[str, Any]

CALLS = 104
NUMBERS = 12
SENTENCES = 24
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
REMARKS = (
    "The {thing} were cheap.",
    "I like these {thing}.",
    "My sister collects {thing}.",
    "We found the {thing} again.",
    "The {thing} were left out in the rain for a whole week.",
    "Nobody could say where all of the {thing} had come from.",
)
NOUNS = """
    river city garden house forest road bridge train boat kitchen school market island castle village mountain lake
    beach farm library horse dog cat bird tree car window door room street park shop tower field cave hotel lamp
    chair table clock
"""


def draw_sum(chance: random.Random) -> tuple[int, str, int]:
    return chance.randint(130, 999), chance.choice("+-*"), chance.randint(12, 99)


def calculator_call(chance: random.Random) -> Row:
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


def one_more(chance: random.Random) -> Row:
    number = chance.randint(10, 99)
    return {"prompt": f"What is one more than {number}?", "completion": str(number + 1)}


def remark(chance: random.Random) -> Row:
    thing = f"{chance.choice(ADJECTIVES.split())} {chance.choice(THINGS)}"
    return {
        "prompt": f"Write one sentence about the {thing}.",
        "completion": chance.choice(REMARKS).format(thing=thing),
    }


def counting(chance: random.Random) -> list[Row]:
    numbers = chance.sample(range(100, 1000), PROMPTS)
    return [{"prompt": f"What number comes after {number}?", "answer": str(number + 1)} for number in numbers]


def sentences(chance: random.Random) -> list[Row]:
    pairs = chance.sample(list(itertools.product(ADJECTIVES.split(), NOUNS.split())), PROMPTS)
    request = "Write one sentence of at most eight words about the {} {}."
    return [{"prompt": request.format(adjective, noun), "word": noun} for adjective, noun in pairs]


def main() -> None:
    chance = random.Random(0)
    files = {
        "sft/calls.jsonl": [calculator_call(chance) for _ in range(CALLS)],
        "sft/numbers.jsonl": [one_more(chance) for _ in range(NUMBERS)],
        "sft/remarks.jsonl": [remark(chance) for _ in range(SENTENCES)],
        "prompts/counting.jsonl": counting(chance),
        "prompts/sentences.jsonl": sentences(chance),
        "prompts/stories.jsonl": [story(chance) for _ in range(PROMPTS)],
    }
    for name, rows in files.items():
        file = Path(__file__).parent / "data/raw" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
