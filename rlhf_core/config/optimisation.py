"""The settings that every trained model has."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .section import Section


class Lora(Section):
    rank: int = Field(0, ge=0, description="0 trains every weight")
    alpha: float | None = Field(None, gt=0, description="null is twice the rank")
    targets: tuple[str, ...] = Field((), description="Module names; empty is every linear layer but the head")
    quantize: Literal["nf4"] | None = Field(None, description="`nf4` holds the frozen weights in 4 bits: QLoRA")

    @property
    def effective_alpha(self) -> float:
        return self.alpha or 2 * self.rank

    @model_validator(mode="after")
    def _only_frozen_weights_are_quantised(self) -> Self:
        if self.quantize and not self.rank:
            raise ValueError("4-bit weights cannot be trained, so quantize needs a rank above 0, such as 16")
        return self


class Optimisation(Section):
    """What every trained model has."""

    learning_rate: float = Field(1e-5, ge=0, description="Peak rate of AdamW")
    schedule: Literal["constant", "linear", "cosine"] = Field("cosine", description="Decay after the warm-up")
    warmup: float = Field(0.03, ge=0, lt=1, description="Share of the steps over which the rate rises")
    weight_decay: float = Field(0.0, ge=0, description="On matrices only")
    max_grad_norm: float = Field(1.0, ge=0, description="0 turns clipping off")
    balance_coef: float = Field(0.001, ge=0, description="Weight of a mixture-of-experts model's balance loss")
    lora: Lora = Lora()
