"""An agent that solves a word problem with a calculator, and then reports the result from a fresh context.

It knows nothing of training. The client takes its server and its key from OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import json
import sys

from calculator import calculate
from openai import OpenAI

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {"type": "function", "function": {"name": "calculate", "description": "Do one sum.", "parameters": PARAMETERS}}


def work_out(client: OpenAI, messages: list[dict[str, str]]) -> str | None:
    """Have the model choose a sum, and return the calculator's result. None means that it has made no usable call."""
    reply = client.chat.completions.create(model="policy", messages=messages, tools=[TOOL])
    calls = reply.choices[0].message.tool_calls
    if not calls:
        return None
    try:
        return calculate(**json.loads(calls[0].function.arguments))
    except (ValueError, TypeError, ZeroDivisionError):
        return None


def report(client: OpenAI, result: str) -> str:
    """Ask for the final answer in a new conversation, which holds nothing of the first but its result."""
    messages = [{"role": "user", "content": f"The calculator gave {result}. Reply with that number alone."}]
    reply = client.chat.completions.create(model="policy", messages=messages)
    return reply.choices[0].message.content.strip(" .\n")


def main() -> None:
    task = json.load(sys.stdin)
    client = OpenAI()

    result = work_out(client, task["messages"])
    is_right = result is not None and report(client, result) == task["fields"]["answer"]
    print(json.dumps({"reward": float(is_right)}))


if __name__ == "__main__":
    main()
