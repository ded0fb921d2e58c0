"""Compare the tokens a second that 64 agents get from a sampler with what that sampler does by itself.

python benchmarks/agent_throughput.py [--engine vllm] [--model NAME] [--turns 2] [--tokens 256]

Each agent is a process that imports `openai`, and asks one question after another. No turn stops early, so all three
measurements write the same number of tokens after the same prompts. The agents' start-up is inside their time.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from rlhf_core.agents.spec import AgentSpec
from rlhf_core.config.cluster import SamplerRole
from rlhf_core.runtime.process_setup import prepare_environment
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import SamplingOptions, SamplingRequest, TurnRequest

AGENTS = 64
AGENT = """
import json, sys
from openai import OpenAI

client = OpenAI()
for question in json.load(sys.stdin)["fields"]["questions"]:
    client.chat.completions.create(model="policy", messages=[{"role": "user", "content": question}])
"""


class Bench:
    """One sampler, and three ways of having it answer the same questions."""

    def __init__(self, options: argparse.Namespace, root: Path) -> None:
        from huggingface_hub import snapshot_download

        from rlhf_core.workers import device
        from rlhf_core.workers.sampler import BuiltinSampler
        from rlhf_core.workers.specs import SamplerSpec
        from rlhf_core.workers.vllm_sampler import VllmSampler

        folder = options.model
        if not Path(folder).is_dir():
            folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.jinja", "merges.txt"])
        precision = device.set_up(len(os.sched_getaffinity(0)))
        role = SamplerRole(engine=options.engine, batch_size=AGENTS, workers=1, tensor_parallel=1, memory_share=0.5)
        engine = {"builtin": BuiltinSampler, "vllm": VllmSampler}[options.engine]
        self.sampler = engine(SamplerSpec(Store(folder), role, options.tokens + 128), precision)

        self.root = root
        self.turns = options.turns
        self.sampling = SamplingOptions(options.tokens, 1.0, stop_ids=[])

    def question(self, agent: int, turn: int) -> str:
        return f"Tell story {turn} about the number {agent}."

    def prompts(self, turn: int) -> list[list[int]]:
        conversations = [[{"role": "user", "content": self.question(agent, turn)}] for agent in range(AGENTS)]
        return [self.sampler.renderer.prompt_ids(messages) for messages in conversations]

    def warm_up(self) -> None:
        self.answer_batch(SamplingOptions(8, 1.0, stop_ids=[]), turn=-1)

    def answer_batch(self, sampling: SamplingOptions, turn: int) -> int:
        from rlhf_core.workers.specs import SamplingJob

        requests = [SamplingRequest(prompt, [seed]) for seed, prompt in enumerate(self.prompts(turn))]
        answers = self.sampler.sample(SamplingJob(f"plain {turn}", [requests]), sampling)
        return sum(len(answer.tokens) for (answer,) in answers[0])

    def plain_answers(self) -> int:
        return sum(self.answer_batch(self.sampling, turn) for turn in range(self.turns))

    def bare_turns(self) -> int:
        writer = self.sampler.turns(self.sampling)
        tokens = 0
        for turn in range(self.turns):
            for number, prompt in enumerate(self.prompts(turn)):
                writer.add(TurnRequest(number, prompt, self.sampling.max_new_tokens, number))
            while writer.is_busy:
                for number, ended in writer.step().items():
                    tokens += len(ended.tokens)
                    writer.forget(number)
        return tokens

    def agents(self) -> int:
        from rlhf_core.workers.specs import SamplingJob

        (self.root / "agent.py").write_text(AGENT)
        spec = AgentSpec(("python", "agent.py"), self.root, {}, self.turns, self.sampling.max_new_tokens, 128, 600, 64)
        items = []
        for agent in range(AGENTS):
            fields = {"questions": [self.question(agent, turn) for turn in range(self.turns)]}
            items.append([SamplingRequest([0], [agent], fields=fields, max_new_tokens=10**6)])
        played = self.sampler.sample(SamplingJob("agents", items), self.sampling, {"": spec})
        episodes = [episode for ((episode,),) in played.values()]
        assert not any(episode.has_failed for episode in episodes), episodes[0].transcript
        return sum(len(episode.own_tokens) for episode in episodes)


def speed_of(name: str, work: Callable[[], int]) -> float:
    began = time.monotonic()
    tokens = work()
    seconds = time.monotonic() - began
    print(f"{name}: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} a second", flush=True)
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["builtin", "vllm"], default="builtin")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--turns", type=int, default=2, help="the calls of each agent")
    parser.add_argument("--tokens", type=int, default=256, help="the tokens of each turn")
    options = parser.parse_args()

    prepare_environment()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        bench.warm_up()
        plain = speed_of("Plain answers", bench.plain_answers)
        bare = speed_of("Turns, with no agent or endpoint", bench.bare_turns)
        agents = speed_of(f"{AGENTS} agents", bench.agents)
    print(f"The agents get {agents / bare:.0%} of the speed of bare turns, and {agents / plain:.0%} of plain answers'.")


if __name__ == "__main__":
    main()
