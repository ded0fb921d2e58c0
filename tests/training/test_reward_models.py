"""Reward models made elsewhere, through the stages."""

import json

import pytest
import torch
from model_kit import save_encoder, save_model, tiny_model
from safetensors.torch import save_file
from tokenizer_kit import tiny_tokenizer
from transformers import AutoModelForSequenceClassification

from rlhf_core.errors import InputError, RunError


@pytest.fixture
def evaluate(workers, root):
    """Evaluates the SFT model against itself, and returns the texts with their rewards and verdicts."""
    (root / "models/ppo").symlink_to("sft")

    def run(**settings):
        workers.run(root, "reward", "evaluate_ppo", settings={"evaluate.prompts": 6, **settings})
        rows = map(json.loads, (root / "samples/evaluate_ppo.jsonl").read_text().splitlines())
        return [{"prompt": row["prompt"], **row["policy"]} for row in rows]

    return run


def plain_scores(model, tokenizer, texts):
    return [model(tokenizer(text, return_tensors="pt")["input_ids"]).logits[0] for text in texts]


def save_foreign(folder, model, tool):
    """Returns the (raw score -> reward) function that the tool itself applies."""
    tensors, config = dict(model.state_dict()), {"architectures": ["LlamaForCausalLM"]}
    head = tensors.pop("score.weight")
    folder.mkdir()
    if tool.startswith("openrlhf"):
        prefix = "score" if tool == "openrlhf" else "value_head"
        tensors[f"{prefix}.weight"] = head
        config = {"architectures": ["RewardModel"], "value_head_prefix": prefix, "mean": 0.5, "std": 2.0}
    elif tool == "llama-factory":
        tensors["lm_head.weight"] = torch.zeros(288, 32)
        save_file(
            {"v_head.summary.weight": head, "v_head.summary.bias": torch.tensor([0.25])},
            folder / "value_head.safetensors",
        )
    if tool == "deepspeed-chat":
        tensors = {name.replace("model.", "rwtransformer.", 1): x for name, x in tensors.items()}
        torch.save({**tensors, "v_head.weight": head}, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    stored = {key: value for key, value in model.config.to_dict().items() if "label" not in key}
    (folder / "config.json").write_text(json.dumps({**stored, **config}))
    tiny_tokenizer().save_pretrained(folder)
    return {"llama-factory": lambda x: x + 0.25, "deepspeed-chat": lambda x: x}.get(tool, lambda x: (x - 0.5) / 2)


@pytest.mark.parametrize("tool", ["openrlhf", "openrlhf-value-head", "llama-factory", "deepspeed-chat"])
def test_another_tools_head_gives_that_tools_scores(evaluate, root, tmp_path, tool):
    model, tokenizer = tiny_model(scorer=True, seed=3), tiny_tokenizer()
    theirs = save_foreign(tmp_path / "theirs", model, tool)
    rows = evaluate(**{"reward.from": str(tmp_path / "theirs")})
    texts = [row["prompt"] + row["text"] + tokenizer.eos_token for row in rows]
    raw = plain_scores(model, tokenizer, texts)
    assert [row["reward"] for row in rows] == pytest.approx([theirs(x.item()) for x in raw], abs=1e-4)
    converted = AutoModelForSequenceClassification.from_pretrained(root / "models/reward")
    torch.testing.assert_close(plain_scores(converted, tokenizer, texts), raw)


def test_a_model_with_another_tokenizer_and_template_reads_the_text_again(workers, evaluate, root, tmp_path):
    tokenizer = tiny_tokenizer(chat=True, merges=[("a", "a"), ("a", "b")])
    save_model(tmp_path / "other", "qwen2", tokenizer, scorer=True)
    rows = evaluate(**{"reward.from": str(tmp_path / "other")})
    chats = [[{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["text"]}] for r in rows]
    scores = plain_scores(
        tiny_model("qwen2", scorer=True), tokenizer, tokenizer.apply_chat_template(chats, tokenize=False)
    )
    assert [row["reward"] for row in rows] == pytest.approx([x.item() for x in scores], abs=1e-4)
    (root / "models/ppo").unlink()
    workers.run(root, "ppo", settings={"ppo.steps": 1})
    assert workers.started["critic"].new_head


def test_a_weighted_sum_of_an_encoder_a_function_and_the_trained_model_and_a_classifier_as_judge(evaluate, tmp_path):
    encoder, judge = save_encoder(tmp_path / "encoder", ["score"]), save_encoder(tmp_path / "judge", ["no", "yes"])
    alone = evaluate(**{"reward.max_steps": 2})
    extra = [{"source": str(tmp_path / "encoder"), "weight": -2}, {"source": "letters.py:wanted_letter", "weight": 0.1}]
    named = {"model": str(tmp_path / "judge"), "label": "yes"}
    rows = evaluate(**{"scoring": {"weight": 0.5, "extra": extra}, "evaluate.judge": named})
    texts = [row["prompt"] + row["text"] for row in rows]
    expected = [
        0.5 * row["reward"] - 2 * score.item() + 0.1 * row["text"].count("b")
        for row, score in zip(alone, plain_scores(encoder, tiny_tokenizer(), texts), strict=True)
    ]
    assert [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-3)
    assert [row["judge"] for row in rows] == [x.argmax().item() for x in plain_scores(judge, tiny_tokenizer(), texts)]


def test_models_that_cannot_score_are_refused(workers, root, tmp_path):
    save_encoder(tmp_path / "judge", ["no", "yes"])
    with pytest.raises(InputError, match="no reward head"):
        workers.run(root, "reward", settings={"reward.from": str(save_model(tmp_path / "plain"))})
    with pytest.raises(InputError, match="labels no, yes, and not one score"):
        workers.run(root, "reward", settings={"reward.from": str(tmp_path / "judge")})
    (root / "models/ppo").symlink_to("sft")
    with pytest.raises(InputError, match=r"no label YES\. Its labels are no, yes"):
        workers.run(
            root, "evaluate_ppo", settings={"evaluate.judge": {"model": str(tmp_path / "judge"), "label": "YES"}}
        )


def test_a_nan_reward_stops_the_run_and_nothing_is_published(workers, root):
    (root / "nan.py").write_text("def reward(completions):\n    return [float('nan')] * len(completions)\n")
    with pytest.raises(RunError, match=r"nan\.py:reward gave NaN"):
        workers.run(root, "reward", "ppo", settings={"reward.from": "nan.py:reward"})
    assert not (root / "models/ppo").exists() and not (root / "metrics/ppo.json").exists()
