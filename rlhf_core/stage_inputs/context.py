"""All that a stage is given."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.cluster import Cluster
from ..config.params import Params
from ..config.round import Round
from ..datasets.prepared import PreparedSplit, Record
from ..errors import InputError
from ..models.files import find_model
from ..planner.model_uses import EPISODES, ModelUse, role_of
from ..planner.pools import Transport
from ..runtime.events import Reporter
from ..storage.checkpoints import Checkpoints
from ..storage.lineage import write_lineage
from ..storage.runs import WorkspaceStore
from ..storage.store import Store
from ..workers.remote import Spec
from ..workers.specs import ModelSpec, SamplerSpec
from .model_locations import ModelLocations


def open_data(root: Path, kind: str, stage: str) -> PreparedSplit:
    """Open the prepared training rows of this kind. If there are none, the error says that `stage` needs them."""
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
    sources: ModelLocations
    #: The models that the table of stages gives this one, by name. The memory plan was made for these.
    uses: Mapping[str, ModelUse]
    transport: Transport
    report: Reporter
    store: WorkspaceStore
    checkpoints: Checkpoints
    #: Outputs are written here under their workspace paths, and moved into place only once all are whole.
    staging: Path
    #: Starts the workers. Returns each name's remote and the precision in use.
    launch: Callable[[Mapping[str, Spec]], tuple[dict[str, Any], str]]
    #: What DVC knows of the stage's dependencies.
    inputs: Mapping[str, Any]
    #: Ends what the stage has started, when this attempt at it is over.
    cleanup: ExitStack
    #: Whether the stage is one of a round's. Its record then has the round's number.
    is_in_round: bool = False
    #: Whether the user has asked for a finished run to be made anew. It then goes on from no other run.
    is_repeat: bool = False
    #: How the result was computed, for the record in its folder.
    made_with: dict[str, Any] = field(default_factory=dict)

    @property
    def precision(self) -> str:
        return self.made_with["precision"]

    @property
    def plays_episodes(self) -> bool:
        return "sampler" in self.uses and self.uses["sampler"].reads.data == EPISODES

    def start(self, **given: Spec) -> dict[str, Any]:
        """Start the workers of the stage's models, and return each one's remote. `given` are specs made already."""
        specs = {name: given.get(name) or self.spec_of(use) for name, use in self.uses.items()}
        remotes, self.made_with["precision"] = self.launch(specs)
        roles = self.cluster.roles.model_dump(mode="json")
        self.made_with["roles"] = {name: roles[role_of(name)] for name in specs}
        if "sampler" in remotes:
            self.made_with["sampler"] = remotes["sampler"].engine
        return remotes

    def share(self, folder: Path) -> Store:
        return self.store.area("models").share(folder)

    def spec_of(self, use: ModelUse, folder: Path | None = None) -> ModelSpec | SamplerSpec:
        """Build the spec from which workers load a model, from its source or from another `folder`."""
        files = self.share(folder or find_model(self.root, use.source))
        role = getattr(self.cluster.roles, role_of(use.name))
        if use.head == "sampler":
            return SamplerSpec(files, role, use.max_length(self.params), self.transport, use.is_always_synced)
        return ModelSpec(
            files, use.head, role.layout(), use.optimisation, use.new_head, self.params.seed, use.ema_decay
        )

    def training_data(self, kind: str) -> PreparedSplit:
        return open_data(self.root, kind, self.stage)

    def held_out(self, kind: str, limit: int) -> list[Record]:
        """Read the first held-out rows of this kind, `limit` at most."""
        rows = PreparedSplit(self.root / "data/prepared" / kind, "held_out")
        return rows.take(range(min(len(rows), limit)))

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
        if self.is_in_round:
            details["round"] = self.round.number
        write_lineage(self.root, self.folder(output), self.inputs, {"stage": self.stage, **self.made_with, **details})
