"""Changes of settings that make a job fit. Each is planned before it is offered."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.files import Settings, build_settings
from ...config.hardware import NodeSpec
from ...errors import InputError
from ..memory.footprints import Place
from ..memory.overheads import GIB, RAY_KILLS_AT
from ..memory.usage import MARGIN
from ..model_uses import StageModels
from ..pools import pool_sizes
from .forecast import Forecast, Scenario
from .model_options import LAYOUT_KEYS
from .sampler_options import SAMPLER_KEYS

Changes = dict[str, Any]

ALL_KEYS = (*LAYOUT_KEYS, *SAMPLER_KEYS)
#: The most times that the nodes are multiplied in search of enough.
MOST_GROWTH = 64
#: No node that can be had has more host memory.
MOST_MEMORY = 32 * 1024 * GIB
#: By block of settings, the stages that its `max_new_tokens` sizes. No remedy shortens answers below the second.
ANSWER_LIMITS = {"ppo": {"ppo", "evaluate_ppo"}, "rollout": {"rollout", "dpo", "evaluate_dpo"}}
SHORTEST_ANSWERS = 2048
#: The smallest `ppo.rollout_batch_size` that a remedy offers.
FEWEST_ANSWERS = 256
LORA_RANK = 16
LORA, QLORA = "Train LoRA adapters", "Train LoRA adapters on 4-bit weights"


@dataclass(frozen=True)
class Remedy:
    changes: Mapping[str, Any]
    summary: str
    #: The fullest node and device over the stages, with the changes.
    peak_host_bytes: int
    peak_device_bytes: int
    marginal: bool
    #: Whether it edits `params.yaml`, and so changes the model that is trained.
    changes_result: bool
    nodes: int

    @property
    def changes_nodes(self) -> bool:
        return "nodes" in self.changes

    @property
    def arguments(self) -> str:
        values = {key: json.dumps(value).replace('"', "") for key, value in self.changes.items()}
        return " ".join(f"--set {shlex.quote(f'{key}={value}')}" for key, value in values.items())

    def to_json(self) -> dict[str, Any]:
        return {"set": dict(self.changes), **{key: value for key, value in vars(self).items() if key != "changes"}}


def peak_bytes(forecasts: Sequence[Forecast], place: Place) -> int:
    return round(max((load.used for each in forecasts if (load := each.peak(place))), default=0))


class _Trials:
    def __init__(
        self, root: Path, settings: Settings, nodes: Sequence[NodeSpec], now: Mapping[StageModels, Forecast]
    ) -> None:
        self.root, self.settings, self.nodes, self.now = root, settings, nodes, now
        #: The tightest first, which is the soonest to rule a change out.
        self.stages = sorted(now, key=lambda stage: -now[stage].share)
        self.models = [model for each in now.values() for model in each.workload.models]
        self.roles = list(dict.fromkeys(model.role for model in self.models))

    def changed(self, changes: Changes) -> Settings:
        parts = (self.settings.params, self.settings.cluster)
        return build_settings(*(part.model_dump(mode="json") for part in parts), changes)

    def _fitting(self, changes: Changes, stage: StageModels, free: tuple[str, ...] = ()) -> Forecast | None:
        try:
            settings = self.changed(changes)
            return Scenario(self.root, settings, stage, settings.cluster.nodes or self.nodes, free).fitting()
        except InputError:  # such as more workers than there are GPUs
            return None

    def attempt(self, summary: str, changes: Changes, free: tuple[str, ...] = ALL_KEYS) -> Remedy | None:
        """Return a remedy of `changes` plus any needed among the `free` keys, or None if some stage cannot fit."""
        found: dict[StageModels, Forecast] = {}
        for stage in self.stages:
            fitting = self._fitting(changes, stage) or self._fitting(changes, stage, free)
            if fitting is None:
                return None
            if fitting.changes:  # what was planned without them no longer counts
                changes, found = {**changes, **fitting.changes}, {}
            else:
                found[stage] = fitting
        after = [each for stage in self.stages if (each := found.get(stage) or self._fitting(changes, stage))]
        if len(after) < len(self.stages):
            return None
        settings = self.changed(changes)
        return Remedy(
            changes,
            summary,
            peak_bytes(after, "host"),
            peak_bytes(after, "device"),
            max(each.share for each in after) > 1 - MARGIN,
            settings.params != self.settings.params,
            sum(node.count for node in settings.cluster.nodes or self.nodes),
        )

    def on_every_device(self, nodes: Sequence[NodeSpec], shared: bool) -> Changes:
        """Return the changes that spread workers over all GPUs or, without GPUs, put one on each node."""
        cluster = self.settings.cluster
        sizes = pool_sizes(cluster, self.roles)
        changes: Changes = {}
        if shared and len(sizes) > 1:
            changes["placement"] = "shared"
        for name in self.roles:
            role = getattr(cluster.roles, name)
            wanted: Changes = {"pool": None} if shared else {}
            if any(node.gpus for node in nodes):
                wanted["workers"] = "auto"
                if name == "sampler":
                    wanted["tensor_parallel"] = "auto"
            else:
                share = 1 if shared or len(sizes) == 1 else role.devices / sum(sizes.values())
                wanted["workers"] = max(1, int(share * sum(node.count for node in nodes)))
            changes |= {f"roles.{name}.{key}": x for key, x in wanted.items() if x != getattr(role, key)}
        return changes

    def with_vllm(self) -> Changes:
        """Return the change to vLLM, which can split a model, if a stage samples on GPUs without it."""
        for each in self.now.values():
            if each.workload.sampler and each.conditions.on_gpu and each.cluster.roles.sampler.engine != "vllm":
                return {"roles.sampler.engine": "vllm"}
        return {}

    def sleeping(self) -> Changes:
        roles = self.settings.cluster.roles
        return {f"roles.{name}.sleep": True for name in self.roles if not getattr(roles, name).sleep}

    def _with_nodes(self, count: int) -> Remedy | None:
        """Try `count` nodes of the first kind that has the most GPUs."""
        grown = max(self.nodes, key=lambda node: node.gpus)
        nodes = [node.model_copy(update={"count": count}) if node is grown else node for node in self.nodes]
        summary = f"Use {sum(node.count for node in nodes)} nodes"
        pools = len(pool_sizes(self.settings.cluster, self.roles))
        for shared in (False, True)[:pools]:  # sharing makes no difference to a single pool
            changes = {"nodes": _written(nodes), **self.on_every_device(nodes, shared), **self.with_vllm()}
            if remedy := self.attempt(summary, changes):
                return remedy
        return None

    def more_nodes(self) -> Remedy | None:
        """Find the fewest nodes that fit, by doubling and then bisecting."""
        start = too_few = max(self.nodes, key=lambda node: node.gpus).count
        enough = start + 1
        while (remedy := self._with_nodes(enough)) is None:
            too_few, enough = enough, 2 * enough
            if enough > MOST_GROWTH * start:
                return None
        while enough - too_few > 1:
            middle = (enough + too_few) // 2
            if fewer := self._with_nodes(middle):
                enough, remedy = middle, fewer
            else:
                too_few = middle
        return remedy

    def more_memory(self) -> Remedy | None:
        size = math.ceil(peak_bytes(list(self.now.values()), "host") / (1 - MARGIN) / RAY_KILLS_AT / GIB) * GIB
        if size > MOST_MEMORY:
            return None
        larger = {"memory": size, "available_memory": None}
        nodes = [
            node if (node.available_memory or node.memory) >= size else node.model_copy(update=larger)
            for node in self.nodes
        ]
        return self.attempt(f"Use nodes with {size // GIB} GiB of free host memory", {"nodes": _written(nodes)}, ())

    def other_results(self) -> Iterator[tuple[str, Changes]]:
        params = self.settings.params
        if params.precision == "fp32":
            yield "Compute in 16 bits", {"precision": "bf16"}
        over = [stage for stage, each in self.now.items() if each.share > 1]
        full = [s for s in over if any(m.learns and not m.lora for m in self.now[s].workload.models)]
        adapters = {f"{stage.name}.lora.rank": LORA_RANK for stage in full}
        if adapters:
            yield LORA, adapters
        learners = [(stage, model) for stage in over for model in self.now[stage].workload.models if model.learns]
        if four_bits := {f"{stage.name}.lora.quantize": "nf4" for stage, model in learners if not model.is_quantised}:
            yield QLORA, adapters | four_bits
        if any(model.role == "critic" for stage in over for model in self.now[stage].workload.models):
            yield "Do without a critic", {"ppo.algorithm": "reinforce++"}
        if not params.data.max_prompt_length:
            yield "Halve the length of rows", {"data.max_length": params.data.max_length // 2}

    def shorter_answers(self) -> Remedy | None:
        """Find the longest answers that fit, by halving the limits of the stages that do not."""
        params = self.settings.params
        over = {stage.name for stage, each in self.now.items() if each.share > 1}
        blocks = [block for block, stages in ANSWER_LIMITS.items() if over & stages]
        tokens = max((getattr(params, block).max_new_tokens for block in blocks), default=0) // 2
        while tokens >= SHORTEST_ANSWERS:
            longer = [block for block in blocks if getattr(params, block).max_new_tokens > tokens]
            changes = {f"{block}.max_new_tokens": tokens for block in longer}
            if remedy := self.attempt(f"Shorten answers to {tokens:,} tokens", changes):
                return remedy
            tokens //= 2
        return None

    def fewer_answers(self) -> Remedy | None:
        """Find the largest RL step that fits, by halving it."""
        ppo = self.settings.params.ppo
        if not any(stage.name == "ppo" and each.share > 1 for stage, each in self.now.items()):
            return None
        answers = ppo.rollout_batch_size // 2
        while answers >= FEWEST_ANSWERS:
            if remedy := self.attempt(f"Take {answers:,} answers a step", {"ppo.rollout_batch_size": answers}):
                return remedy
            answers //= 2
        return None


def _written(nodes: Sequence[NodeSpec]) -> list[dict[str, Any]]:
    return [{"count": node.count, **node.model_dump(mode="json", exclude_defaults=True)} for node in nodes]


def find_remedies(
    root: Path, settings: Settings, nodes: Sequence[NodeSpec], now: Mapping[StageModels, Forecast]
) -> list[Remedy]:
    """List changes that make all stages in `now` fit, cheapest first: layout, placement, nodes, then training."""
    trials = _Trials(root, settings, nodes, now)
    found = [trials.attempt("Run a smaller layout", {})]
    if len(trials.roles) > len(pool_sizes(settings.cluster, trials.roles)) and trials.sleeping():
        found.append(trials.attempt("Let roles sleep between their turns", trials.sleeping()))
    wider: Changes = {}
    if any(node.gpus for node in nodes):
        wider, shared = (trials.on_every_device(nodes, shared) for shared in (False, True))
        if wider:
            found.append(trials.attempt("Shard over all GPUs", wider))
        if shared != wider:
            found.append(trials.attempt("Let all roles share all GPUs", shared))
        if vllm := trials.with_vllm():
            wider |= vllm
            found.append(trials.attempt("Sample with vLLM", wider))
    elif several := [name for name in trials.roles if getattr(settings.cluster.roles, name).worker_count > 1]:
        found.append(trials.attempt("Run fewer workers", {f"roles.{name}.workers": 1 for name in several}))
    host_is_over = any(load.share > 1 and load.site.place == "host" for each in now.values() for load in each.loads)
    if host_is_over or not any(found):
        found.append(trials.more_nodes())
    for summary, changes in trials.other_results():
        if summary == QLORA and any(remedy and remedy.summary == LORA for remedy in found):
            continue
        remedy = trials.attempt(summary, changes)
        if remedy is None and wider:
            remedy = trials.attempt(f"{summary}, over all GPUs", wider | changes)
        found.append(remedy)
    found.append(trials.shorter_answers())
    if host_is_over:
        found += [trials.fewer_answers(), trials.more_memory()]
    # One that only adds to an earlier one is no help.
    remedies: list[Remedy] = []
    for remedy in filter(None, found):
        if not any(all(remedy.changes.get(key, ...) == x for key, x in r.changes.items()) for r in remedies):
            remedies.append(remedy)
    return remedies
