"""Environments for tests, and a workspace whose tiny chat model can play them."""

import random
from pathlib import Path

from tokenizer_kit import TURN_END, tiny_tokenizer
from workspace_kit import make_workspace, write_rows

from rlhf_core.config.files import load_settings
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer
from rlhf_core.rl.generation import as_groups, environments_of, requests_for
from rlhf_core.trajectories import SamplingOptions

DROPS_THOUGHT = (Path(__file__).parent / "datasets/templates/drops_thought.jinja").read_text()
GAMES = '''
import asyncio, os, random, time


class Letters:
    """Three turns, each paid for its share of a's. Replies take an unforeseeable time."""

    def reset(self, prompt, fields):
        self.turns = 0
        return [{"role": "user", "content": prompt}]

    async def step(self, message):
        await asyncio.sleep(os.urandom(1)[0] / 20_000)
        self.turns += 1
        said = message["content"].rpartition("</think>")[2]
        return [{"role": "user", "content": f"{random.randrange(9)}:"}], said.count("a") / 9, self.turns == 3


class Down(Letters):
    def step(self, message):
        assert not os.path.exists("outage")
        return [], 0, True


class Flaky(Letters):
    def step(self, message):
        if message["content"].endswith("bbb"):
            raise KeyError("no such move")
        return super().step(message)
'''


def make_game(root, settings=None, **model):
    """The SFT model thinks in each turn, and its template drops the thoughts of earlier ones."""
    tokenizer, chance = tiny_tokenizer(template=DROPS_THOUGHT), random.Random(0)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.eos_token = TURN_END
    ppo = {"algorithm": "grpo", "environment": "games.py:Letters", "max_new_tokens": 96, "steps": 4}
    changes = {"reward.from": "none", "data.max_length": 160, "evaluate.prompts": 16}
    changes |= {f"ppo.{key}": value for key, value in ppo.items()}
    make_workspace(root, changes | (settings or {}), tokenizer=tokenizer, **model)

    def exchange(number):
        said = "<think>c</think>" + "".join(chance.choices("ab", k=3))
        return [{"role": "user", "content": f"{number}:"}, {"role": "assistant", "content": said}]

    rows = [[m for n in [i, *chance.sample(range(9), i % 3)] for m in exchange(n)] for i in range(120)]
    write_rows(root / "data/raw/sft/rows.jsonl", [{"messages": messages} for messages in rows])
    (root / "games.py").write_text(GAMES)
    return root


def assert_exact_tokens(rig, root):
    """Each token's log-prob under the trainer is the sampler's, over turns whose thoughts a template would drop."""
    folder, records = root / "models/sft", PreparedSplit(root / "data/prepared/prompts", "train").take(range(4))
    policy, sampler, renderer = rig.load(folder), rig.sampler(folder), Renderer(load_tokenizer(folder))
    sampling, settings = SamplingOptions(96, 0.7, renderer.stop_ids), load_settings(root)
    environment = environments_of(root, settings, settings.params.rl_tasks)
    samples = sampler.start(requests_for(records, 0, 4, 0), sampling, environment).result()
    outputs = policy.infer(as_groups(records, samples), 0.7).result()
    pairs = [pair for group in zip(samples, outputs, strict=True) for pair in zip(*group, strict=True)]
    assert max(abs(output.tokens - played.log_probs).max() for played, output in pairs) < 1e-4
    whole = [played for played, _ in pairs if renderer.spell(played.tokens).count("</think>") == 3]
    assert len(whole) >= 8
    assert renderer.spell(renderer.prompt_ids(whole[0].transcript.messages[:-1])).count("</think>") == 0
