"""TRL's side, which runs in TRL's venv. It reads the work from a JSON file and writes the result over it."""

import gc
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

Work = dict[str, Any]

#: Each is tried in turn, from the best so far, until a value takes over NEAR_TIE times as long as the best.
SEARCH = {
    "micro_batch": [1, 2, 4, 8, 16, 32],
    "pad_to_multiple_of": [16, None, 128],
    "precision": ["bf16", "mixed", "fp32"],
}
NEAR_TIE = 1.1


class Steps(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.time())

    on_train_begin = on_step_end


def load(work: Work, scorer: bool = False, key: str = "model") -> Any:
    dtype = torch.bfloat16 if work["choice"]["precision"] == "bf16" else torch.float32
    if not scorer:
        return AutoModelForCausalLM.from_pretrained(work[key], dtype=dtype)
    return AutoModelForSequenceClassification.from_pretrained(work[key], dtype=dtype, num_labels=1)


def options(work: Work, rows: int) -> dict[str, Any]:
    return {
        "output_dir": "output",
        "use_cpu": not torch.cuda.is_available(),
        "bf16": work["choice"]["precision"] == "mixed",
        "per_device_train_batch_size": work["choice"]["micro_batch"],
        "gradient_accumulation_steps": rows // work["choice"]["micro_batch"],
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "adam_beta2": 0.95,
        "learning_rate": work["settings"]["learning_rate"],
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def fitting(work: Work) -> tuple[list[Work], dict[str, Any]]:
    """Each step's rows are sorted by length, so that its micro-batches have the least padding."""
    batches = [sorted(batch, key=lambda g: len(g["prompt"]) + max(map(len, g["answers"]))) for batch in work["batches"]]
    return [group for batch in batches for group in batch], {
        **options(work, len(batches[0])),
        "max_steps": len(batches),
        "max_length": None,
        "train_sampling_strategy": "sequential",
        "pad_to_multiple_of": work["choice"]["pad_to_multiple_of"],
    }


def sft(work: Work, tokenizer: Any) -> Any:
    groups, settings = fitting(work)
    rows = []
    for group in groups:
        (answer,) = group["answers"]
        trained = map(int, group["trained"][0]) if group["trained"] else [1] * len(answer)
        rows.append({"input_ids": group["prompt"] + answer, "completion_mask": [*[0] * len(group["prompt"]), *trained]})
    config = trl.SFTConfig(**settings, completion_only_loss=True)
    return trl.SFTTrainer(load(work), config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def reward(work: Work, tokenizer: Any) -> Any:
    groups, settings = fitting(work)
    rows = [
        {"chosen_ids": g["prompt"] + g["answers"][0], "rejected_ids": g["prompt"] + g["answers"][1]} for g in groups
    ]
    model = load(work, scorer=True)
    model.score.weight.data.copy_(torch.tensor(work["head"]))
    # The score is read at the last token that is not padding, and ours is read at the answer's terminator.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(
        min(set(range(len(tokenizer))) - {answer[-1] for group in groups for answer in group["answers"]})
    )
    model.config.pad_token_id = tokenizer.pad_token_id
    config = trl.RewardConfig(**settings)
    return trl.RewardTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def dpo(work: Work, tokenizer: Any) -> Any:
    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
            return dataset

    groups, settings = fitting(work)
    rows = [{"prompt_ids": g["prompt"], "chosen_ids": g["answers"][0], "rejected_ids": g["answers"][1]} for g in groups]
    config = trl.DPOConfig(**settings, beta=work["settings"]["beta"])
    return OnTokens(load(work), load(work), config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def ppo(work: Work, tokenizer: Any) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    settings, size = work["settings"], len(work["batches"][0])
    config = PPOConfig(
        **options(work, size),
        total_episodes=size * len(work["batches"]),
        num_ppo_epochs=settings["epochs"],
        response_length=settings["max_new_tokens"],
        temperature=settings["temperature"],
        kl_coef=settings["kl_coef"],
        stop_token="eos",
        num_sample_generations=0,
    )
    # This trainer masks every token that equals padding, so padding must not be the chat's end of turn.
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.unk_token or tokenizer.pad_token, "left"
    steps = [[{"input_ids": group["prompt"]} for group in batch] for batch in work["batches"]]
    data = Dataset.from_list(steps[0])
    reward_model, critic = (load(work, scorer=True, key="reward_model") for _ in range(2))
    trainer = PPOTrainer(config, tokenizer, load(work), load(work), reward_model, data, critic, eval_dataset=data)
    trainer.dataloader = [trainer.data_collator(step) for step in steps]
    return trainer


def grpo(work: Work, tokenizer: Any) -> Any:
    settings = work["settings"]
    config = trl.GRPOConfig(
        **options(work, len(work["batches"][0]) * settings["samples_per_prompt"]),
        max_steps=len(work["batches"]),
        num_generations=settings["samples_per_prompt"],
        max_completion_length=settings["max_new_tokens"],
        temperature=settings["temperature"],
        beta=settings["kl_coef"],
        shuffle_dataset=False,
        pad_to_multiple_of=work["choice"]["pad_to_multiple_of"],
        model_init_kwargs={"dtype": "bfloat16" if work["choice"]["precision"] == "bf16" else "float32"},
    )
    data = Dataset.from_list([{"prompt": tokenizer.decode(g["prompt"])} for batch in work["batches"] for g in batch])
    scorer = load(work, scorer=True, key="reward_model")
    return trl.GRPOTrainer(work["model"], scorer, config, train_dataset=data, processing_class=tokenizer)


def train(work: Work) -> dict[str, Any]:
    gc.collect()
    build = {"sft": sft, "reward": reward, "dpo": dpo, "ppo": ppo, "grpo": grpo}[work["job"]]
    trainer = build(work, AutoTokenizer.from_pretrained(work["model"]))
    trainer.add_callback(steps := Steps())
    trainer.train()
    rows = [{**logged, "time": at} for logged, at in zip(trainer.state.log_history, steps.times[1:], strict=False)]
    return {"began": steps.times[0], "steps": rows, "version": trl.__version__}


def search(work: Work) -> dict[str, Any]:
    """One step for each choice, after a warm-up. Eight rows are enough where the rows are given."""
    batch, tried = work["batches"][0][: None if work["job"] in ("ppo", "grpo") else 8], []
    has_bf16 = torch.cuda.is_available() or any(
        name.endswith("bf16") and has for name, has in torch.cpu.get_capabilities().items()
    )
    pads = has_bf16 and work["job"] != "ppo"  # fewer shapes need fewer bf16 kernels
    best = {"micro_batch": 1, "pad_to_multiple_of": 16 if pads else None, "precision": "bf16" if has_bf16 else "fp32"}
    train({**work, "batches": [batch[:2]], "choice": best, "settings": {**work["settings"], "max_new_tokens": 4}})

    def seconds(choice: dict[str, Any]) -> float:
        if choice not in [each["choice"] for each in tried]:
            result = train({**work, "batches": [batch], "choice": choice})
            tried.append({"choice": choice, "seconds": result["steps"][0]["time"] - result["began"]})
        return next(each["seconds"] for each in tried if each["choice"] == choice)

    rows = len(batch) * (work["settings"].get("samples_per_prompt") or 1)
    allowed = {
        "micro_batch": lambda size: size <= rows,
        "pad_to_multiple_of": lambda _: pads,
        "precision": lambda _: has_bf16,
    }
    for name, values in SEARCH.items():
        for value in filter(allowed[name], values):
            if NEAR_TIE * seconds(best) < seconds(choice := {**best, name: value}):
                break
            best = min(best, choice, key=seconds)
    return {"tried": tried}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    given = json.loads(file.read_text())
    file.write_text(json.dumps(train(given) if given["choice"] else search(given)))
