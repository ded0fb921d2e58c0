"""Write questions with one right answer into data/raw/prompts, beside this file. Each question occurs once."""

import json
import random
from pathlib import Path

SYSTEM = "You answer briefly."
EACH_KIND = 800


def addition(chance: random.Random) -> tuple[str, int]:
    a, b = chance.randint(2, 49), chance.randint(2, 49)
    return f"What is {a} + {b}?", a + b


def subtraction(chance: random.Random) -> tuple[str, int]:
    a = chance.randint(10, 59)
    b = chance.randint(2, a - 1)
    return f"What is {a} - {b}?", a - b


def largest(chance: random.Random) -> tuple[str, int]:
    a, b, c = chance.sample(range(10, 100), 3)
    return f"Which is the largest: {a}, {b} or {c}?", max(a, b, c)


def main() -> None:
    chance = random.Random(0)
    answers: dict[str, int] = {}
    for count, kind in enumerate((addition, subtraction, largest), start=1):
        while len(answers) < count * EACH_KIND:
            answers.update([kind(chance)])
    questions = chance.sample(list(answers), len(answers))
    file = Path(__file__).parent / "data/raw/prompts/arithmetic.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w") as rows:
        for question in questions:
            prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
            print(json.dumps({"prompt": prompt, "answer": str(answers[question])}), file=rows)


if __name__ == "__main__":
    main()
