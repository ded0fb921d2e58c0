"""All that a stage is given."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..config.cluster import Cluster
from ..config.params import Optimisation, Params
from ..config.round import ROUND_STAGES, Round
from ..datasets.prepared import PreparedSplit
from ..errors import InputError
from ..runtime.events import Reporter
from ..storage.checkpoints import Checkpoints
from ..storage.lineage import write_lineage
from ..storage.store import Store
from ..workers.remote import Spec, role_of
from ..workers.specs import ModelSpec, SamplerSpec

SFT_MODEL = "models/sft"
REWARD_MODEL = "models/reward"


def open_data(root: Path, kind: str, stage: str) -> PreparedSplit:
    """A kind's training rows, which `stage` cannot do without."""
    data = PreparedSplit(root / "data/prepared" / kind, "train")
    if not len(data):
        instead = {"sft": ", or name a model in sft.from", "reward": ", or name a reward in reward.from"}
        raise InputError(f"{stage} needs {kind} data. Put files in data/raw/{kind}{instead.get(stage, '')}.")
    return data


@dataclass
class Context:
    stage: str
    root: Path
    params: Params
    cluster: Cluster
    round: Round
    report: Reporter
    store: Store
    checkpoints: Checkpoints
    #: Outputs are written here under their workspace paths, and moved into place only once all are whole.
    staging: Path
    #: Starts the workers. Returns each name's remote and the precision in use.
    launch: Callable[[Mapping[str, Spec]], tuple[dict[str, Any], str]]
    #: What DVC knows of the stage's dependencies.
    inputs: Mapping[str, Any]
    #: How the result was computed, for the record in its folder.
    made_with: dict[str, Any] = field(default_factory=dict)

    @property
    def precision(self) -> str:
        return self.made_with["precision"]

    def start(self, specs: Mapping[str, Spec]) -> dict[str, Any]:
        remotes, self.made_with["precision"] = self.launch(specs)
        roles = self.cluster.roles.model_dump(mode="json")
        self.made_with["roles"] = {name: roles[role_of(name)] for name in specs}
        if "sampler" in remotes:
            self.made_with["sampler"] = remotes["sampler"].engine
        return remotes

    def share(self, folder: Path) -> Store:
        return (self.store / "models").share(folder)

    def model(
        self,
        role: str,
        folder: Path,
        kind: Literal["policy", "scorer"],
        optimisation: Optimisation | None = None,
        **more: Any,
    ) -> ModelSpec:
        layout = getattr(self.cluster.roles, role).layout()
        return ModelSpec(self.share(folder), kind, layout, optimisation, seed=self.params.seed, **more)

    def sampler(self, folder: Path, new_tokens: int) -> SamplerSpec:
        return SamplerSpec(self.share(folder), self.cluster.roles.sampler, self.params.data.max_length + new_tokens)

    def training_data(self, kind: str) -> PreparedSplit:
        return open_data(self.root, kind, self.stage)

    def held_out(self, kind: str) -> PreparedSplit:
        return PreparedSplit(self.root / "data/prepared" / kind, "held_out")

    def folder(self, output: str) -> Path:
        (self.staging / output).mkdir(parents=True, exist_ok=True)
        return self.staging / output

    def write_json(self, output: str, value: Any) -> None:
        self.folder(str(Path(output).parent))
        (self.staging / output).write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")

    def write_results(self, metrics: Mapping[str, Any], history: Sequence[Mapping[str, float]] | None = None) -> None:
        self.write_json(f"metrics/{self.stage}.json", metrics)
        if history is not None:
            self.write_json(f"plots/{self.stage}.json", history)

    def write_samples(self, rows: Sequence[Mapping[str, Any]]) -> None:
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (self.folder("samples") / f"{self.stage}.jsonl").write_text(lines, encoding="utf-8")

    def write_record(self, output: str, **details: Any) -> None:
        if self.stage in ROUND_STAGES:
            details["round"] = self.round.number
        write_lineage(self.root, self.folder(output), self.inputs, {"stage": self.stage, **self.made_with, **details})
