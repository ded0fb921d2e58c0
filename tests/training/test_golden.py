"""Each algorithm's curves against recorded ones, so that a change of code cannot move a result unseen.

`RLHF_RECORD_GOLDEN=1 pytest tests/training/test_golden.py -k NAME` records a case. Do that only for a new case, or
to correct a wrong result.
"""

import json
import os
from pathlib import Path

import pytest
from rig import ON_GPU, copy_workspace
from tokenizer_kit import EOS
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from workspace_kit import make_workspace

pytestmark = [pytest.mark.actors, pytest.mark.skipif(ON_GPU, reason="the curves were recorded on a CPU")]

GOLDEN = Path(__file__).with_name("golden.json")
PASSES = {"max_steps": 3, "batch_size": 8, "learning_rate": 0.001}
SETTINGS = {
    "sft": PASSES,
    "reward": PASSES,
    "dpo": {**PASSES, "pairs": "data/prepared/preference"},
    "ppo": {"steps": 3, "rollout_batch_size": 8, "max_new_tokens": 5, "learning_rate": 0.001, "kl_coef": 0.1},
}
#: Each case's stage, and that stage's settings.
CASES = {
    "sft": ("sft", {}),
    "reward": ("reward", {}),
    "dpo": ("dpo", {}),
    "dpo, smoothed, with an SFT term": ("dpo", {"label_smoothing": 0.1, "nll_coef": 0.2}),
    "dpo with LoRA": ("dpo", {"lora": {"rank": 2}}),
    "ipo": ("dpo", {"loss": "ipo"}),
    "simpo": ("dpo", {"loss": "simpo", "beta": 2.0}),
    "orpo": ("dpo", {"loss": "orpo"}),
    "best_of_n": ("dpo", {"loss": "best_of_n"}),
    "ppo": ("ppo", {}),
    "ppo with one update": ("ppo", {"minibatches": 1}),
    "ppo with its options": (
        "ppo",
        {"critic_warmup_steps": 1, "ptx_coef": 0.5, "kl_target": 1, "normalise_reward": True, "missing_eos_penalty": 1},
    ),
    "grpo": ("ppo", {"algorithm": "grpo", "epochs": 2}),
    "grpo with one update": ("ppo", {"algorithm": "grpo", "minibatches": 1}),
    "rloo": ("ppo", {"algorithm": "rloo"}),
    "reinforce++": ("ppo", {"algorithm": "reinforce++", "gamma": 0.9}),
    **{
        name: ("ppo", {"algorithm": name, "samples_per_prompt": 2, "kl_penalty": True})
        for name in ("dapo", "dr_grpo", "gspo", "cispo")
    },
}
#: A count of clipped tokens jumps with the last bit of a ratio, and the gap is rounding itself.
UNSTEADY = ("clipped", "sampler_gap", "accuracy")


def character_tokenizer():
    """With so few tokens, another processor's rounding hardly ever changes which one is sampled."""
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate("0123456789: abcd")}, []))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens([EOS])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS)


@pytest.fixture(scope="module")
def start(actors, tmp_path_factory):
    tokenizer = character_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    root = make_workspace(tmp_path_factory.mktemp("golden") / "workspace", tokenizer=tokenizer, **sizes)
    actors().run(root, "prepare", "sft", "reward", settings=SETTINGS)
    return root


@pytest.mark.parametrize("case", CASES)
def test_the_curves_have_not_moved(workers, start, tmp_path, case):
    stage, settings = CASES[case]
    root = copy_workspace(start, tmp_path / "workspace")
    if stage in ("dpo", "ppo"):
        workers.run(root, stage, settings={stage: settings} if settings else {})
    rows = json.loads((root / "plots" / f"{stage}.json").read_text())
    curves = {name: [row[name] for row in rows if name in row] for name in rows[-1] if name not in UNSTEADY}
    golden = json.loads(GOLDEN.read_text())
    if os.environ.get("RLHF_RECORD_GOLDEN"):
        golden[case] = curves
        lines = (f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in golden.items())
        GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        pytest.skip("recorded")
    for name, values in golden[case].items():
        assert curves[name] == pytest.approx(values, rel=1e-4, abs=2e-5), name
