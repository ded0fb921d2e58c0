"""The context of a running stage: its settings, its workers, and where its outputs go."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config.cluster import Cluster
from ..config.params import Params
from ..config.round import Round
from ..config.tasks import Task
from ..datasets.prepared import PreparedRow, PreparedSplit
from ..errors import InputError
from ..models.files import find_model
from ..planner.model_uses import ModelUse, role_of
from ..planner.pools import Transport
from ..runtime.events import Reporter
from ..storage.checkpoints import Checkpoints
from ..storage.lineage import write_lineage
from ..storage.runs import WorkspaceStore
from ..storage.store import Store
from ..workers.remote import WorkerSpec
from ..workers.specs import ModelSpec, SamplerSpec
from .model_locations import ModelLocations

#: What a stage can be given in place of its training data.
_INSTEAD_OF_DATA = {"sft": ", or name a model in sft.from", "reward": ", or name a reward in reward.from"}


def open_data(root: Path, kind: str, stage: str) -> PreparedSplit:
    """Open the prepared training rows of this kind. If there are none, the error says that `stage` needs them."""
    data = PreparedSplit(root / "data/prepared" / kind, "train")
    if not len(data):
        instead = _INSTEAD_OF_DATA.get(stage, "")
        raise InputError(f"{stage} needs {kind} data. Put files in data/raw/{kind}{instead}.")
    return data


@dataclass
class Context:
    """The one argument of a stage's `run`. Through it the stage starts workers, reads data and writes its outputs."""

    stage: str
    root: Path
    params: Params
    cluster: Cluster
    round: Round
    locations: ModelLocations
    #: The models that the table of stages gives this one, by name. The memory plan was made for these.
    uses: Mapping[str, ModelUse]
    #: How the policy's weights travel to the sampler.
    transport: Transport
    report: Reporter
    store: WorkspaceStore
    checkpoints: Checkpoints
    #: Outputs are written here under their workspace paths, and moved into place only once all are whole.
    staging: Path
    #: Starts the workers. Returns the driver's handle on each model, and the precision in use.
    launch: Callable[[Mapping[str, WorkerSpec]], tuple[dict[str, Any], str]]
    #: DVC's hash of each of the stage's dependencies, and the values of its settings.
    inputs: Mapping[str, Any]
    #: Ends what the stage has started, when this attempt at it is over.
    cleanup: ExitStack
    #: Whether the stage is one of a round's. Its record then has the round's number.
    is_in_round: bool = False
    #: Whether the user has asked for a finished run to be made anew. It then resumes no other run.
    is_repeat: bool = False
    #: How the result was computed, for the record in its folder.
    made_with: dict[str, Any] = field(default_factory=dict)

    @property
    def precision(self) -> str:
        """The precision that the workers compute in. It is known once they have started."""
        return self.made_with["precision"]

    @property
    def tasks(self) -> tuple[Task, ...]:
        """The tasks that the stage's sampler answers, with the stage's limits."""
        if "sampler" not in self.uses:
            return ()
        return self.uses["sampler"].tasks

    @property
    def plays_episodes(self) -> bool:
        """Whether any of these tasks has an environment or an agent."""
        return any(task.has_episodes for task in self.tasks)

    def start(self, **ready_specs: WorkerSpec) -> dict[str, Any]:
        """Start the workers of the stage's models, and return the driver's handle on each, by name.

        A model is loaded as the table of stages says, unless `ready_specs` has a spec for it.
        """
        specs = {name: ready_specs.get(name) or self.spec_of(use) for name, use in self.uses.items()}
        models, precision = self.launch(specs)

        roles = self.cluster.roles.model_dump(mode="json")
        self.made_with["precision"] = precision
        self.made_with["roles"] = {name: roles[role_of(name)] for name in specs}
        if "sampler" in models:
            self.made_with["sampler"] = models["sampler"].engine
        return models

    def share(self, folder: Path) -> Store:
        """Make a local folder readable for workers on any node."""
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
        """Open the prepared training rows of this kind."""
        return open_data(self.root, kind, self.stage)

    def held_out(self, kind: str, limit: int) -> list[PreparedRow]:
        """Read the first held-out rows of this kind, `limit` at most."""
        rows = PreparedSplit(self.root / "data/prepared" / kind, "held_out")
        return rows.take(range(min(len(rows), limit)))

    def folder(self, output: str) -> Path:
        """Create and return the folder in which to write an output, such as `models/sft`."""
        folder = self.staging / output
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def write_results(self, metrics: Mapping[str, Any], history: Sequence[Mapping[str, float]] | None = None) -> None:
        """Write the stage's metrics and, for a stage that trains, a row for each step."""
        self._write_json("metrics", metrics)
        if history is not None:
            self._write_json("plots", history)

    def write_samples(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Write an evaluation's answers."""
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (self.folder("samples") / f"{self.stage}.jsonl").write_text(lines, encoding="utf-8")

    def write_record(self, output: str, **details: Any) -> None:
        """Write how an output was made, and its lineage, into its folder."""
        if self.is_in_round:
            details["round"] = self.round.number
        write_lineage(self.root, self.folder(output), self.inputs, {"stage": self.stage, **self.made_with, **details})

    def _write_json(self, folder: str, value: Any) -> None:
        text = json.dumps(value, indent=2, allow_nan=False) + "\n"
        (self.folder(folder) / f"{self.stage}.json").write_text(text, encoding="utf-8")
