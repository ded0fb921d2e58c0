"""A running `rlhf host`, and a tiny model whose replies are known."""

import itertools
import re
import signal
import threading
import time

import httpx
import psutil
import pytest
import torch
from model_kit import tiny_model
from tokenizer_kit import TURN_END, tiny_tokenizer
from workspace_kit import start

KEY = "only-for-this-test"
CALL = '<call>{"name": "add", "arguments": {"a": 1, "b": 2}}</call>'
#: What the scripted model says after each of these words, which are tokens of their own.
SCRIPT = {"Greet": ["Hel", "lo", " there", TURN_END], "Add": [CALL, TURN_END], "Three": ["It is", " 3", TURN_END]}
#: As ChatML, but the prompt for a reply ends with the last message's text, so that the script can go on from that.
ECHOING = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' %}{{ messages[loop.index0 - 1].content }}{% endif %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ messages[-1].content }}{% endif %}"
)


def save_scripted_model(folder):
    """Its layers add nothing, so each token alone decides the next. After `Loop` it never stops."""
    script = {**SCRIPT, "Loop": ["Loop"]}
    tokenizer = tiny_tokenizer(template=ECHOING)
    tokenizer.eos_token = TURN_END
    tokenizer.add_tokens([word for cue, words in script.items() for word in (cue, *words) if word != TURN_END])
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 2048}
    model = tiny_model("qwen3", **sizes, eos_token_id=tokenizer.eos_token_id)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        model.model.embed_tokens.weight.zero_()
        model.model.embed_tokens.weight[:256, -1] = 1
        model.lm_head.weight[:256, -1] = torch.linspace(0.6, 0.61, 256)
        steps = [step for cue, words in script.items() for step in itertools.pairwise([cue, *words])]
        for place, step in enumerate(steps):
            token, following = tokenizer.convert_tokens_to_ids(step)
            model.model.embed_tokens.weight[token, place] = 1
            model.lm_head.weight[following, place] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Host:
    """`rlhf host`, once it serves. With no `key` it makes its own."""

    def __init__(self, root, *arguments, key=KEY):
        self.output = ""
        self.process = start(root, "rlhf", "host", "--port", "0", *arguments, environment={"RLHF_HOST_TOKEN": key})
        threading.Thread(target=self._read, daemon=True).start()
        self.until(lambda: "Serving" in self.output)
        self.url = re.search(r"Anthropic's to (\S+)", self.output)[1]
        self.key = key or re.search(r"key is (\S+)", self.output)[1]

    def _read(self):
        for line in self.process.stdout:
            self.output += line
            print(line, end="")

    def until(self, condition):
        deadline = time.monotonic() + 600
        while time.monotonic() < deadline:
            if result := condition():
                return result
            if self.process.poll() is not None:
                break
            time.sleep(0.1)
        pytest.fail(f"It did not happen:\n{self.output}")

    def post(self, path, **body):
        return httpx.post(f"{self.url}/v1/{path}", json=body, headers={"x-api-key": self.key}, timeout=600)

    def chat(self, text, **options):
        return self.post("chat/completions", model="any", messages=[{"role": "user", "content": text}], **options)

    def family(self):
        return [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(recursive=True)]

    def engines(self):
        return [each for each in self.family() if "rlhf_core.hosting.engine_main" in each.cmdline()]

    def addresses(self):
        return {c.laddr.ip for each in self.family() for c in each.net_connections() if c.status == "LISTEN"}

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(120) == 0
        assert "Traceback" not in self.output


def check_both_clients(host):
    """Whole and streamed replies, and a call of a tool with its result, through each of the official clients."""
    import anthropic
    import openai

    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    greet, add = [{"role": "user", "content": "Greet"}], [{"role": "user", "content": "Add"}]

    with openai.OpenAI(base_url=f"{host.url}/v1", api_key=host.key, max_retries=0) as client:
        create, tools = client.chat.completions.create, [{"name": "add", "parameters": schema}]
        tools = [{"type": "function", "function": tool} for tool in tools]
        whole = create(model="any", messages=greet)
        assert whole.choices[0].message.content == "Hello there" and whole.usage.completion_tokens == 4
        assert [model.id for model in client.models.list()] == [whole.model]
        pieces = [chunk.choices[0].delta.content for chunk in create(model="any", messages=greet, stream=True)]
        assert next(filter(None, pieces)) == "Hel" and "".join(filter(None, pieces)) == "Hello there"
        assert create(model="any", messages=greet, stop=" th").choices[0].message.content == "Hello"
        with client.chat.completions.stream(model="any", messages=add, tools=tools) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("add", '{"a": 1, "b": 2}')

    with anthropic.Anthropic(base_url=host.url, api_key=host.key, max_retries=0) as client:
        options = {"model": "any", "max_tokens": 4096, "tools": [{"name": "add", "input_schema": schema}]}
        called = client.messages.create(messages=add, **options)
        (use,) = called.content
        assert (called.stop_reason, use.name, use.input) == ("tool_use", "add", {"a": 1, "b": 2})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Three"}
        messages = [*add, {"role": "assistant", "content": called.content}, {"role": "user", "content": [result]}]
        with client.messages.stream(messages=messages, **options) as stream:
            assert "".join(stream.text_stream) == "It is 3"
            assert stream.get_final_message().model == whole.model


def check_sampling(host):
    """After a word that the script lacks, all bytes are about equally likely."""

    def said(**options):
        return host.chat("?", max_tokens=8, **options).raise_for_status().json()["choices"][0]["message"]["content"]

    assert said(seed=1) == said(seed=1) != said(seed=-1)
    assert said() != said()
    assert said(temperature=0) == said(top_p=0) == said(temperature=1e-30)
