"""Collects the settings that a script gives, with helpers for the parts of a job that all tools describe alike."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from ..config.params import NO_REWARD, OWN_PAIRS
from ..errors import InputError
from .files import Read
from .flags import Flag, Flags, Value, sources_of, spell
from .launch import Launch

Stage = Literal["sft", "reward", "dpo", "ppo"]

#: The other tools' words for schedules and precisions, and ours for each.
SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
}
PRECISIONS = {"bf16": "bf16", "fp16": "fp16", "fp32": "fp32", "no": "fp32"}
OFF = Value(False)


@dataclass
class Draft:
    """A translation in progress. A tool's translator reads `flags`, and does one of three things with each.

    - `put` carries it over into a setting.
    - `accept` says that it took effect although no setting holds its value.
    - `drop` gives the reason why it was left out. A flag that is never mentioned is left out too.
    """

    launch: Launch
    flags: Flags
    read: Read
    #: The device count in the script.
    stated_devices: Value[int] | None
    #: The device count from --gpus, which overrides the script's.
    given_devices: int | None = None
    #: The script's path.
    origin: str = ""
    #: The settings so far, by dotted key.
    settings: dict[str, Value[Any]] = field(default_factory=dict)
    accepted: set[Flag] = field(default_factory=set)
    drop_reasons: dict[Flag, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any) -> None:
        """Set a setting to a `Value`, or to a constant that comes from no flag."""
        if not isinstance(value, Value):
            value = Value(value)
        self.settings[key] = value

    def accept(self, *values: Value[Any]) -> None:
        """Count these values' flags as carried over, although no setting holds them."""
        self.accepted |= sources_of(values)

    def drop(self, *values: Value[Any], reason: str) -> None:
        """Record why these values' flags are left out. The reason is shown only if nothing else carries them over."""
        for flag in sources_of(values):
            self.drop_reasons[flag] = reason

    def note(self, text: str) -> None:
        """Add something that the user should check, unless it is already listed."""
        if text not in self.notes:
            self.notes.append(text)

    def devices(self) -> Value[int]:
        """Return the number of devices: that of --gpus, or else the script's, or else 1."""
        if self.given_devices:
            if self.stated_devices is not None:
                self.drop(self.stated_devices, reason="--gpus replaces it")
            return Value(self.given_devices)

        if self.stated_devices is None:
            self.note(
                "The script does not say how many GPUs it ran on, so the workers and batch sizes are those for one. "
                "Import it again with --gpus N."
            )
        return self.stated_devices or Value(1)

    def put_choice(self, key: str, word: Value[str], our_words: dict[str, str]) -> None:
        """Set a setting to our word for the other tool's word, or drop the flag if we have none."""
        if word.value in our_words:
            self.put(key, word.derive(our_words[word.value]))
        else:
            choices = dict.fromkeys(our_words.values())
            self.drop(word, reason=f"{key} is one of {', '.join(choices)}")

    def put_model(self, stage: Stage, flag_name: str) -> None:
        """Set the model from a flag. For a stage after SFT it is also `sft.from`, where such stages start."""
        model = self.flags.text(flag_name)
        if not model:
            raise InputError(f"the command names no model: it has no --{flag_name}.")

        self.put("model.name", model)
        if stage != "sft":
            self.put("sft.from", model)
        if stage == "dpo":
            self.put("dpo.pairs", OWN_PAIRS)
            self.put("reward.from", NO_REWARD)

    def put_epochs(self, stage: Stage, epochs: Value[float]) -> None:
        """Set the number of epochs, rounded up to a whole number."""
        if epochs.value != int(epochs.value):
            self.note(f"{spell(epochs.sources)} was rounded up to whole epochs; {stage}.max_steps stops earlier.")
        self.put(f"{stage}.epochs", epochs.derive(math.ceil(epochs.value)))

    def put_warmup_steps(self, stage: Stage, warmup: Value[int], total: Value[int] | None = None) -> None:
        """Convert a number of warm-up steps to a share of the `total` steps, if that total is known."""
        key = f"{stage}.warmup"
        if not warmup:
            self.put(key, warmup.derive(0.0))
        elif total and warmup.value < total.value:
            self.put(key, warmup.derive(warmup.value / total.value, total))
        else:
            self.drop(warmup, reason=f"{key} is a share of the steps, and their number depends on the data")

    def put_lora(self, stage: Stage, rank: Value[int], alpha: Value[Any], targets: Value[list[str]]) -> None:
        """Set the LoRA rank and, unless it is 0, the alpha and the target modules."""
        self.put(f"{stage}.lora.rank", rank)
        if rank:
            self.put(f"{stage}.lora.alpha", alpha)
            self.put(f"{stage}.lora.targets", targets)
        else:
            self.drop(alpha, targets, reason="the script does not turn LoRA on")

    def put_four_bits(self, stage: Stage, wanted: Value[bool]) -> None:
        """Turn QLoRA on if it is wanted. Call this after `put_lora`."""
        if not wanted:
            self.accept(wanted)
        elif self.settings[f"{stage}.lora.rank"]:
            self.put(f"{stage}.lora.quantize", wanted.derive("nf4"))
        else:
            self.drop(wanted, reason="4-bit weights need LoRA, which the script does not turn on")

    def put_sharding(
        self, role: str, zero: Value[int], optimizer: Value[bool] = OFF, parameters: Value[bool] = OFF
    ) -> None:
        """Set a role's ZeRO stage and offload. An offload that DeepSpeed ignores at that stage is dropped."""
        self.put(f"roles.{role}.zero_stage", zero)

        offload: Value[list[str]] = Value([])
        for name, wanted, lowest_stage in (("optimizer", optimizer, 1), ("parameters", parameters, 3)):
            if not wanted:
                offload += wanted.derive([])  # a flag that turns it off is carried over too
            elif zero.value >= lowest_stage:
                offload += wanted.derive([name])
            else:
                self.drop(wanted, reason=f"under ZeRO stage {zero.value}, DeepSpeed does not offload the {name}")
        self.put(f"roles.{role}.offload", offload)

    def put_frozen(
        self, role: str, workers: Value[int], zero: Value[int], tokens: Value[int], offload: Value[bool]
    ) -> None:
        """Set the workers, micro-batch and sharding of a model that is not trained."""
        self.put(f"roles.{role}.workers", workers)
        self.put(f"roles.{role}.micro_batch_tokens", tokens)
        if zero.value != 3:  # only ZeRO-3 shards such a model
            zero = zero.derive(0)
        self.put_sharding(role, zero, parameters=offload)

    def put_trained(self, role: str, workers: Value[int], tokens: Value[int], checkpointing: Value[bool]) -> None:
        """Set the workers, micro-batch and gradient checkpointing of a model that is trained."""
        self.put(f"roles.{role}.workers", workers)
        self.put(f"roles.{role}.micro_batch_tokens", tokens)
        self.put(f"roles.{role}.gradient_checkpointing", checkpointing)

    def put_builtin_sampler(self, workers: Value[int], batch_size: Value[int]) -> None:
        """Set up the sampler for a job that does not use vLLM."""
        self.put("roles.sampler.engine", "builtin")
        self.put("roles.sampler.workers", workers)
        self.put("roles.sampler.batch_size", batch_size)

    def put_ppo_lengths(self, prompt: Value[int], answer: Value[int]) -> Value[int]:
        """Set the maximum lengths of a prompt and an answer, and return their sum."""
        total = prompt + answer
        self.put("ppo.max_new_tokens", answer)
        self.put("data.max_prompt_length", prompt)
        self.put("data.max_length", total)
        return total

    def put_ppo_steps(self, prompts: Value[int], passes: Value[float], prompts_per_step: Value[int]) -> None:
        """Convert passes over the prompts to `ppo.steps`. If the number of prompts is unknown, leave a note."""
        if prompts.value <= 0:
            self.drop(passes, reason="PPO runs for ppo.steps")
            self.note(
                f"The script's length depends on its data. Set ppo.steps to {passes.value:g} x your prompts / "
                f"{prompts_per_step.value}."
            )
            return

        steps_per_pass = prompts // prompts_per_step
        steps = max(1, math.ceil(passes.value * steps_per_pass.value))
        self.put("ppo.steps", steps_per_pass.derive(steps, passes))
        self.note(f"ppo.steps assumes that the data has all {prompts.value:,} prompts of {spell(prompts.sources)}.")


def micro_batch_tokens(stage: Stage, rows: Value[int], length: Value[int]) -> Value[int]:
    """Convert a micro-batch from rows to tokens."""
    tokens = rows * length
    if stage in ("reward", "dpo"):  # a row of preference data is two sequences
        return tokens * Value(2)
    return tokens
