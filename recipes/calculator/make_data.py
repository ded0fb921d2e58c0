"""Write the data into data/raw, beside this file.

The SFT rows show how to call the calculator, on questions that name the operation. The RL prompts are word
problems, whose operation the model has to find. Their numbers are too large for it to work out by itself.
"""

import json
import random
from pathlib import Path
from typing import Any

from calculator import calculate

DEMONSTRATIONS, PROBLEMS = 112, 1200
PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
SCHEMA = {"type": "function", "function": {"name": "calculate", "description": "Do one sum.", "parameters": PARAMETERS}}
THINGS = ("apples", "books", "coins", "nails", "stamps", "tiles", "bricks", "cards")
NAMES = {
    "+": ("sum", "addition"),
    "-": ("difference", "subtraction"),
    "*": ("product", "multiplication"),
    "/": ("quotient", "division"),
}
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
    "/": (
        "{a} {things} are shared among {b} people. How many does each get?",
        "{a} {things} go into bags of {b}. How many bags is that?",
    ),
}


def draw_sum(chance: random.Random) -> tuple[int, str, int]:
    sign, b = chance.choice("+-*/"), chance.randint(12, 99)
    return b * chance.randint(11, 40) if sign == "/" else chance.randint(130, 2999), sign, b


def demonstration(chance: random.Random) -> dict[str, Any]:
    a, sign, b = draw_sum(chance)
    expression, name = f"{a} {sign} {b}", chance.choice(NAMES[sign])
    question = chance.choice(LESSONS).format(a=a, b=b, name=name, things=chance.choice(THINGS))
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": calculate(expression)},
        {"role": "assistant", "content": calculate(expression)},
    ]
    return {"messages": messages, "tools": [SCHEMA]}


def problem(chance: random.Random) -> dict[str, Any]:
    a, sign, b = draw_sum(chance)
    story = chance.choice(STORIES[sign]).format(a=a, b=b, things=chance.choice(THINGS))
    return {"prompt": story, "answer": calculate(f"{a} {sign} {b}")}


def main() -> None:
    chance = random.Random(0)
    for kind, make, count in (("sft", demonstration, DEMONSTRATIONS), ("prompts", problem, PROBLEMS)):
        file = Path(__file__).parent / "data/raw" / kind / "calculator.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(json.dumps(make(chance)) + "\n" for _ in range(count)))


if __name__ == "__main__":
    main()
