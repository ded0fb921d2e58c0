"""An agent that solves a word problem with a calculator, and then reports the result from a fresh context.

It knows nothing of training. The client takes its server and its key from OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import json
import sys
from typing import Any

from calculator import calculate
from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {"type": "function", "function": {"name": "calculate", "description": "Do one sum.", "parameters": PARAMETERS}}


def work_out(client: OpenAI, messages: list[Any]) -> list[Any] | None:
    """Have the model choose a sum. Return its call and the calculator's reply, or None if it made no usable call."""
    turn = client.chat.completions.create(model="policy", messages=messages, tools=[TOOL]).choices[0].message
    if not turn.tool_calls:
        return None
    call = turn.tool_calls[0]
    try:
        result = calculate(**json.loads(call.function.arguments))
    except (ValueError, TypeError, ZeroDivisionError):
        return None
    return [turn, {"role": "tool", "tool_call_id": call.id, "content": result}]


def report(client: OpenAI, working: list[Any]) -> str:
    """Ask for the final answer in a new conversation, which has the working and not the problem."""
    messages = [{"role": "user", "content": "What is the result?"}, *working]
    turn = client.chat.completions.create(model="policy", messages=messages, tools=[TOOL]).choices[0].message
    return (turn.content or "").strip(" .\n")


def main() -> None:
    task = json.load(sys.stdin)
    client = OpenAI()

    working = work_out(client, task["messages"])
    is_right = working is not None and report(client, working) == task["fields"]["answer"]
    print(json.dumps({"reward": float(is_right)}))


if __name__ == "__main__":
    main()
