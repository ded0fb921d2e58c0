"""Count the right answers and the near misses that `exact_answer` pays: `python benchmarks/exact_answers.py [GSM8K]`.

The competition answers are generated. GSM8K is that data set's `test.jsonl`.
"""

import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rlhf_core.rewards.answers import exact_answer

#: An answer, other ways to write it, and near misses. a < b < c are primes, and d is twice a.
FORMS = [
    (r"\frac{a}{b}", [r"\dfrac{a}{b}", "a/b"], [r"\frac{b}{a}", r"-\frac{a}{b}", "a", "b"]),
    (r"a\sqrt{b}", [r"a \sqrt{b}", r"\sqrt{b}\cdot a"], [r"b\sqrt{a}", r"\sqrt{b}", "a"]),
    (r"\frac{\sqrt{a}}{b}", [r"\frac{1}{b}\sqrt{a}"], [r"\sqrt{\frac{a}{b}}", r"\frac{a}{b}"]),
    (r"a\pi", [r"a \pi"], ["a", r"\frac{\pi}{a}"]),
    ("a", ["a.0", "x = a", r"a \text{ cm}", r"\text{a}"],
     [r"a\pi", r"\sqrt{a}", "a^2", "(a, b)", "-a", "ax", "ai", "a!"]),
    ("d", [r"2 \cdot a = d"], [r"2 \cdot a", r"\frac{1}{d}", "d.001", "d, b", "d + x", r"d \text{ or } b"]),
    (r"\left( a, \frac{b}{c} \right)", [r"(a,\frac{b}{c})"], [r"(\frac{b}{c}, a)", "a"]),
    ("(a, b, c)", ["(a,b,c)"], ["(a, c, b)", "(a, b)"]),
    (r"[a, b)", [r"\left[a,b\right)"], ["(a, b)", "[a, b]"]),
    (r"(-\infty, a) \cup (b, \infty)", [r"(b,\infty)\cup(-\infty,a)"], [r"(-\infty, a] \cup (b, \infty)"]),
    ("ax^2 + bx + c", ["c + bx + ax^{2}"], ["ax^2 - bx + c", "c"]),
    ("a + bi", ["bi + a"], ["a - bi", "a"]),
    (r"a^\circ", [r"a^{\circ}", "a"], [r"b^\circ"]),
    ("a, b", ["b, a"], ["a", "a, c"]),
    ("y = ax + b", ["y = b + ax"], ["y = bx + a"]),
    (r"\begin{pmatrix} a \\ b \end{pmatrix}", [r"\begin{pmatrix}a\\b\end{pmatrix}"],
     [r"\begin{pmatrix}b\\a\end{pmatrix}"]),
    (r"a,\!000", ["a000", "a{,}000"], ["a"]),
    (r"a \pm \sqrt{b}", [r"a + \sqrt{b}, a - \sqrt{b}"], [r"a + \sqrt{b}"]),
    ("2^{a}", [r"2^{ a }"], ["2", "2^{b}"]),
    (r"\$a.50", ["a.5"], ["a"]),
]  # fmt: skip
SOLUTIONS = [
    "After 3 steps we get $\\boxed{{{}}}$.",
    "#### Step 1\nIt is \\[ \\boxed{{{}}} \\] in 2 ways.",
    "So it is ${}$.",
]
PRIMES = [11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47]


def filled(form: str, values: dict[str, int]) -> str:
    return re.sub(
        r"\\\\|\\(?:begin|end|text)\{[ a-z]{2,}\}|\\[a-z]+|[a-d]", lambda x: str(values.get(x[0], x[0])), form
    )


def competition(draws: int) -> Iterator[tuple[str, str, int]]:
    chance = random.Random(0)
    for answer, right, wrong in FORMS * draws:
        a, b, c = sorted(chance.sample(PRIMES, 3))
        values = {"a": a, "b": b, "c": c, "d": 2 * a}
        for given in [answer, *right, *wrong]:
            yield (
                chance.choice(SOLUTIONS).format(filled(given, values)),
                filled(answer, values),
                int(given not in wrong),
            )


def gsm8k(path: Path) -> Iterator[tuple[str, str, int]]:
    for line in path.read_text(encoding="utf-8").splitlines():
        solution = json.loads(line)["answer"]
        work, _, number = solution.rpartition("#### ")
        miss = int(number.replace(",", "")) + 1
        for ending in ("#### {}", "The answer is {}.", "So \\boxed{{{}}}"):
            yield work + ending.format(number), solution, 1
            yield work + ending.format(miss), solution, 0


if __name__ == "__main__":
    sets = {"generated": competition(10), **({"GSM8K": gsm8k(Path(sys.argv[1]))} if sys.argv[1:] else {})}
    for name, cases in sets.items():
        paid: dict[int, list[float]] = {1: [], 0: []}
        for completion, answer, is_right in cases:
            paid[is_right] += exact_answer([completion], [answer])
            if paid[is_right][-1] != is_right:
                print(f"  {'unpaid' if is_right else 'paid'}: {completion[-80:]!r} for {answer[-40:]!r}")
        print(
            f"{name}: pays {sum(paid[1]):g} of {len(paid[1])} right answers, {sum(paid[0]):g} of {len(paid[0])} wrong"
        )
