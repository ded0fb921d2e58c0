"""The LoRA adapter that is stored beside a model's merged weights, and its form for peft and vLLM.

It holds all that LoRA has learnt since the base model, so the adapters of stages that follow each other are joined.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import InputError, first_line, require_format
from .files import ADAPTER_FILE

FORMAT = 1


@dataclass(frozen=True)
class Base:
    """The model that an adapter applies to."""

    #: A name on the hub, or a folder, which may be relative to the workspace.
    name: str
    revision: str | None = None
    #: For a stage's output, the id of its record. The folder may hold another model by now.
    record: str | None = None
    #: It was held in 4 bits.
    quantize: str | None = None


@dataclass(frozen=True)
class Adapter:
    base: Base
    alpha: float
    #: For each layer, by name: A as [rank, inputs], and B as [outputs, rank].
    factors: dict[str, tuple[Tensor, Tensor]]
    #: A reward model's head.
    score: Tensor | None = None

    @property
    def rank(self) -> int:
        return len(next(iter(self.factors.values()))[0])

    def update(self, layer: str) -> tuple[Tensor, Tensor] | None:
        """Return two factors whose product is the layer's change, or None if the adapter leaves it alone."""
        if layer not in self.factors:
            return None
        down, up = self.factors[layer]
        return down, up * (self.alpha / self.rank)

    def followed_by(self, later: "Adapter") -> "Adapter":
        """Join two adapters into one, whose rank is the sum of theirs."""
        rank, factors = self.rank + later.rank, {}
        for layer in sorted({*self.factors, *later.factors}):
            downs, ups = zip(*filter(None, (self.update(layer), later.update(layer))), strict=True)
            down, up = torch.cat(downs), torch.cat(ups, dim=1)
            # vLLM takes only one rank for all layers.
            padding = rank - len(down)
            factors[layer] = (
                torch.nn.functional.pad(down, (0, 0, 0, padding)),
                torch.nn.functional.pad(up, (0, padding)),
            )
        return Adapter(
            replace(self.base, quantize=self.base.quantize or later.base.quantize), rank, factors, later.score
        )

    def _tensors(self, prefix: str = "") -> dict[str, Tensor]:
        tensors = {} if self.score is None else {f"{prefix}score.weight": self.score}
        for layer, (down, up) in self.factors.items():
            tensors |= {f"{prefix}{layer}.lora_A.weight": down, f"{prefix}{layer}.lora_B.weight": up}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    def save(self, path: Path) -> None:
        details = {"format": FORMAT, "base": asdict(self.base), "alpha": self.alpha}
        save_file(self._tensors(), path, metadata={"rlhf": json.dumps(details)})

    def save_for_peft(self, folder: Path) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM" if self.score is None else "SEQ_CLS",
            "base_model_name_or_path": self.base.name,
            "revision": self.base.revision,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": sorted(self.factors),
            "modules_to_save": None if self.score is None else ["score"],
            "bias": "none",
            "inference_mode": True,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        save_file(self._tensors("base_model.model."), folder / "adapter_model.safetensors", metadata={"format": "pt"})


def read_adapter(folder: Path) -> Adapter | None:
    """Read the adapter of the model in `folder`, if it has one."""
    path = folder / ADAPTER_FILE
    if not path.exists():
        return None
    try:
        with safe_open(path, framework="pt") as file:
            details = json.loads(file.metadata()["rlhf"])
            require_format(path, details["format"], FORMAT)
            tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
        layers = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
        factors = {layer: (tensors[f"{layer}.lora_A.weight"], tensors[f"{layer}.lora_B.weight"]) for layer in layers}
        return Adapter(Base(**details["base"]), details["alpha"], factors, tensors.get("score.weight"))
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}).") from None
