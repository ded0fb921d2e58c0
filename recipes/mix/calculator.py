"""An environment with one tool. An episode earns 1 if its last turn is the right number."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(expression: str) -> str:
    """Do one sum."""
    found = re.fullmatch(r"\s*(\d{1,12})\s*([-+*/])\s*(\d{1,12})\s*", expression)
    if not found:
        raise ValueError("give two numbers and one of + - * /")
    return f"{OPERATIONS[found[2]](int(found[1]), int(found[3])):.10g}"


class WordProblem:
    tools = (calculate,)

    def reset(self, prompt: str, fields: dict[str, str]) -> str:
        self.answer = fields["answer"]
        return prompt

    def step(self, message: dict[str, str]) -> tuple[list[str], float, bool]:
        """Judge a turn that calls no tool."""
        return [], float(message["content"].strip(" .\n") == self.answer), True
