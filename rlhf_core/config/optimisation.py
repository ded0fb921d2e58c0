"""The optimiser and LoRA settings, which the blocks `sft`, `reward`, `ppo` and `dpo` all have."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .section import Section


class Lora(Section):
    """The `lora` block of a trained model."""

    rank: int = Field(0, ge=0, description="LoRA rank; 0 trains every weight")
    alpha: float | None = Field(None, gt=0, description="LoRA alpha; null is twice the rank")
    targets: tuple[str, ...] = Field((), description="Modules to adapt; empty is every linear layer but the head")
    quantize: Literal["nf4"] | None = Field(None, description="`nf4` stores frozen weights in 4 bits (QLoRA)")

    @property
    def effective_alpha(self) -> float:
        """Return `alpha`, or twice the rank if it is not set."""
        return self.alpha or 2 * self.rank

    @model_validator(mode="after")
    def _check_quantize_has_adapters(self) -> Self:
        if self.quantize and not self.rank:
            raise ValueError("4-bit weights cannot be trained, so quantize needs a rank above 0, such as 16")
        return self


class Optimisation(Section):
    """The base of every block that trains a model."""

    learning_rate: float = Field(1e-5, ge=0, description="Peak learning rate of AdamW")
    schedule: Literal["constant", "linear", "cosine"] = Field("cosine", description="Decay after the warm-up")
    warmup: float = Field(0.03, ge=0, lt=1, description="Share of steps that warm up")
    weight_decay: float = Field(0.0, ge=0, description="Weight decay, on matrices only")
    max_grad_norm: float = Field(1.0, ge=0, description="Gradient clipping; 0 turns it off")
    balance_coef: float = Field(0.001, ge=0, description="Weight of the mixture-of-experts balance loss")
    lora: Lora = Lora()
