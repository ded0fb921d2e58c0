"""The LoRA adapter that is stored beside a model's merged weights, and its export for peft and vLLM.

An adapter holds all that LoRA has learnt since the base model, so the adapters of consecutive stages are joined.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad

from ..errors import InputError, first_line, require_format
from .files import ADAPTER_FILE

FORMAT = 1


@dataclass(frozen=True)
class AdapterBase:
    """The model that an adapter applies to."""

    #: A name on the hub, or a folder, which may be relative to the workspace.
    name: str
    revision: str | None = None
    #: For a stage's output, the id of its record. The folder may hold another model by now.
    record: str | None = None
    #: The 4-bit format that the model was held in during training, if any.
    quantize: str | None = None


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter. It adds `alpha / rank * B @ A` to the weight of each layer in `factors`."""

    base: AdapterBase
    alpha: float
    #: For each layer, by name: A ("down") as [rank, inputs], and B ("up") as [outputs, rank].
    factors: dict[str, tuple[Tensor, Tensor]]
    #: A reward model's head.
    score: Tensor | None = None

    @property
    def rank(self) -> int:
        """The rank, which all layers share."""
        down, _ = next(iter(self.factors.values()))
        return len(down)

    def update(self, layer: str) -> tuple[Tensor, Tensor] | None:
        """Return two factors whose product is the layer's change, or None if the adapter leaves it alone."""
        if layer not in self.factors:
            return None
        down, up = self.factors[layer]
        return down, up * (self.alpha / self.rank)

    def followed_by(self, later: "Adapter") -> "Adapter":
        """Join two adapters into one, whose rank is the sum of theirs."""
        rank = self.rank + later.rank
        factors = {}
        for layer in sorted({*self.factors, *later.factors}):
            both = [self.update(layer), later.update(layer)]
            updates = [update for update in both if update is not None]
            down = torch.cat([down for down, _ in updates])
            up = torch.cat([up for _, up in updates], dim=1)

            # vLLM takes only one rank for all layers.
            padding = rank - len(down)
            factors[layer] = (pad(down, (0, 0, 0, padding)), pad(up, (0, padding)))

        base = replace(self.base, quantize=self.base.quantize or later.base.quantize)
        # The factors are already scaled, so alpha equals the rank.
        return Adapter(base, alpha=rank, factors=factors, score=later.score)

    def _tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Return all tensors under peft's names."""
        tensors = {}
        if self.score is not None:
            tensors[f"{prefix}score.weight"] = self.score.contiguous()
        for layer, (down, up) in self.factors.items():
            tensors[f"{prefix}{layer}.lora_A.weight"] = down.contiguous()
            tensors[f"{prefix}{layer}.lora_B.weight"] = up.contiguous()
        return tensors

    def save(self, path: Path) -> None:
        """Write the file that `read_adapter` reads."""
        details = {"format": FORMAT, "base": asdict(self.base), "alpha": self.alpha}
        save_file(self._tensors(), path, metadata={"rlhf": json.dumps(details)})

    def save_for_peft(self, folder: Path) -> None:
        """Write the two files that peft and vLLM load an adapter from."""
        is_scorer = self.score is not None
        alpha = self.alpha
        if alpha == int(alpha):
            alpha = int(alpha)

        config = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if is_scorer else "CAUSAL_LM",
            "base_model_name_or_path": self.base.name,
            "revision": self.base.revision,
            "r": self.rank,
            "lora_alpha": alpha,
            "target_modules": sorted(self.factors),
            "modules_to_save": ["score"] if is_scorer else None,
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

        factors = {}
        for name, down in tensors.items():
            if name.endswith(".lora_A.weight"):
                layer = name.removesuffix(".lora_A.weight")
                factors[layer] = (down, tensors[f"{layer}.lora_B.weight"])
        return Adapter(AdapterBase(**details["base"]), details["alpha"], factors, tensors.get("score.weight"))
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}).") from None
