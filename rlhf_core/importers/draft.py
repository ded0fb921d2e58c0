"""The settings that a script has given so far, and the parts of a job that every tool describes alike."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from ..config.params import NO_REWARD, OWN_PAIRS
from ..errors import InputError
from .files import Read
from .flags import Flag, Flags, Value, spell
from .launch import Launch

Stage = Literal["sft", "reward", "dpo", "ppo"]

SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
}
PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "no": "fp32"}
PPO_ROLES = ("policy", "critic", "reference", "reward", "sampler")
OFF = Value(False)


@dataclass
class Draft:
    launch: Launch
    flags: Flags
    read: Read
    stated_devices: Value[int] | None
    """The device count in the script."""
    given_devices: int | None = None
    """The device count from --gpus, which overrides the script's."""
    origin: str = ""
    settings: dict[str, Value[Any]] = field(default_factory=dict)
    understood: set[Flag] = field(default_factory=set)
    """Flags that took effect without being the source of a value."""
    reasons: dict[Flag, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any) -> None:
        self.settings[key] = value if isinstance(value, Value) else Value(value)

    def put_choice(self, key: str, word: Value[str], ours: dict[str, str]) -> None:
        if word.value in ours:
            self.put(key, word.gives(ours[word.value]))
        else:
            self.drop(word, f"{key} is one of {', '.join(dict.fromkeys(ours.values()))}")

    def accept(self, *values: Value[Any]) -> None:
        self.understood.update(*(value.sources for value in values))

    def drop(self, value: Value[Any], reason: str) -> None:
        self.reasons.update(dict.fromkeys(value.sources, reason))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def devices(self) -> Value[int]:
        if self.given_devices:
            self.drop(self.stated_devices or Value(0), "--gpus replaces it")
            return Value(self.given_devices)
        if self.stated_devices is None:
            self.note(
                "The script does not say how many GPUs it ran on, so the workers and batch sizes are those for one. "
                "Import it again with --gpus N."
            )
        return self.stated_devices or Value(1)

    def put_model(self, stage: Stage, *names: str) -> None:
        """Set the model from the flag `names`. For a stage after SFT it is also `sft.from`, where such stages start."""
        model = self.flags.text(*names)
        if not model:
            raise InputError(f"the command names no model: it has no --{names[0]}.")
        self.put("model.name", model)
        if stage != "sft":
            self.put("sft.from", model)
        if stage == "dpo":
            self.put("dpo.pairs", OWN_PAIRS)
            self.put("reward.from", NO_REWARD)

    def put_epochs(self, stage: Stage, epochs: Value[float]) -> None:
        if epochs.value != int(epochs.value):
            self.note(f"{spell(epochs.sources)} was rounded up to whole epochs; {stage}.max_steps stops earlier.")
        self.put(f"{stage}.epochs", epochs.gives(math.ceil(epochs.value)))

    def put_warmup_steps(self, stage: Stage, warmup: Value[int], total: Value[int] | None = None) -> None:
        if not warmup:
            self.put(f"{stage}.warmup", warmup.gives(0.0))
        elif total and warmup.value < total.value:
            self.put(f"{stage}.warmup", warmup.gives(warmup.value / total.value, total))
        else:
            self.drop(warmup, f"{stage}.warmup is a share of the steps, and their number depends on the data")

    def put_lora(self, stage: Stage, rank: Value[int], alpha: Value[Any], targets: Value[list[str]]) -> None:
        self.put(f"{stage}.lora.rank", rank)
        if rank:
            self.put(f"{stage}.lora.alpha", alpha)
            self.put(f"{stage}.lora.targets", targets)
        else:
            self.drop(alpha.gives(None, targets), "the script does not turn LoRA on")

    def put_four_bits(self, stage: Stage, wanted: Value[bool]) -> None:
        """Turn QLoRA on. Call it after `put_lora`."""
        if not wanted:
            self.accept(wanted)
        elif self.settings[f"{stage}.lora.rank"]:
            self.put(f"{stage}.lora.quantize", wanted.gives("nf4"))
        else:
            self.drop(wanted, "4-bit weights need LoRA, which the script does not turn on")

    def put_sharding(
        self, role: str, zero: Value[int], optimizer: Value[bool] = OFF, parameters: Value[bool] = OFF
    ) -> None:
        """Set a role's ZeRO stage and offload. An offload that DeepSpeed ignores at that stage is dropped."""
        self.put(f"roles.{role}.zero_stage", zero)
        offload: Value[list[str]] = Value([])
        for name, wanted, lowest in (("optimizer", optimizer, 1), ("parameters", parameters, 3)):
            if wanted and zero.value < lowest:
                self.drop(wanted, f"under ZeRO stage {zero.value}, DeepSpeed does not offload the {name}")
            else:
                offload = offload.gives([*offload.value, name] if wanted else offload.value, wanted)
        self.put(f"roles.{role}.offload", offload)

    def put_frozen(
        self, role: str, workers: Value[int], zero: Value[int], tokens: Value[int], offload: Value[bool]
    ) -> None:
        """Set the workers, batch and sharding of a model that is not trained. Only ZeRO-3 shards such a model."""
        self.put(f"roles.{role}.workers", workers)
        self.put(f"roles.{role}.micro_batch_tokens", tokens)
        self.put_sharding(role, zero.gives(3 if zero.value == 3 else 0), parameters=offload)

    def put_trained(self, role: str, workers: Value[int], tokens: Value[int], checkpointing: Value[bool]) -> None:
        self.put(f"roles.{role}.workers", workers)
        self.put(f"roles.{role}.micro_batch_tokens", tokens)
        self.put(f"roles.{role}.gradient_checkpointing", checkpointing)

    def put_builtin_sampler(self, workers: Value[int], batch_size: Value[int]) -> None:
        self.put("roles.sampler.engine", "builtin")
        self.put("roles.sampler.workers", workers)
        self.put("roles.sampler.batch_size", batch_size)

    def put_ppo_lengths(self, prompt: Value[int], answer: Value[int]) -> Value[int]:
        self.put("ppo.max_new_tokens", answer)
        self.put("data.max_prompt_length", prompt)
        self.put("data.max_length", prompt + answer)
        return prompt + answer

    def put_ppo_steps(self, prompts: Value[int], passes: Value[float], prompts_per_step: Value[int]) -> None:
        """Convert passes over the prompts to `ppo.steps`. If the number of prompts is unknown, leave a note."""
        if prompts.value > 0:
            steps = max(1, math.ceil(passes.value * (prompts // prompts_per_step).value))
            self.put("ppo.steps", prompts.gives(steps, passes, prompts_per_step))
            self.note(f"ppo.steps assumes that the data has all {prompts.value:,} prompts of {spell(prompts.sources)}.")
        else:
            self.drop(passes, "PPO runs for ppo.steps")
            self.note(
                f"The script's length depends on its data. Set ppo.steps to {passes.value:g} x your prompts / "
                f"{prompts_per_step.value}."
            )


def micro_batch_tokens(stage: Stage, rows: Value[int], length: Value[int]) -> Value[int]:
    """Convert a micro-batch from rows to tokens. A row of preference data is two sequences."""
    return rows * length * Value(2 if stage in ("reward", "dpo") else 1)
