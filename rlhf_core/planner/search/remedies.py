"""Finds changes of settings that make a job fit. Each is planned before it is offered."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...config.files import Settings, build_settings
from ...config.hardware import NodeSpec
from ...errors import InputError
from ..memory.overheads import GIB, RAY_KILLS_AT
from ..memory.sampler_memory import agents_per_engine
from ..memory.usage import MARGIN
from ..model_uses import StageModels
from ..pools import pool_sizes
from ..workload import PlannedModel
from .forecast import Forecast, peak_bytes, roles_of
from .gpu_allocation import gpu_count
from .scenario import ALL_KEYS, Scenario

#: New values of settings, by dotted key.
Changes = dict[str, Any]

#: The most times that the nodes are multiplied in search of enough.
MOST_GROWTH = 64
#: No node that can be had has more host memory.
MOST_MEMORY = 32 * 1024 * GIB
#: By block of settings, the stages whose answers its `max_new_tokens` limits.
ANSWER_LIMITS = {"ppo": {"ppo", "evaluate_ppo"}, "rollout": {"rollout", "dpo", "evaluate_dpo"}}
#: The smallest `max_new_tokens` that a remedy offers.
SHORTEST_ANSWERS = 2048
#: The smallest `ppo.rollout_batch_size` that a remedy offers.
FEWEST_ANSWERS = 256
LORA_RANK = 16


@dataclass(frozen=True)
class Remedy:
    """A change of settings with which every planned stage fits."""

    changes: Mapping[str, Any]
    summary: str
    #: The fullest node and device over the stages, with the changes.
    peak_host_bytes: int
    peak_device_bytes: int
    marginal: bool
    #: Whether it edits `params.yaml`, and so changes the model that is trained.
    changes_result: bool
    #: The number of nodes that it runs on.
    nodes: int

    @property
    def changes_nodes(self) -> bool:
        """Whether it needs other hardware."""
        return "nodes" in self.changes

    @property
    def arguments(self) -> str:
        """The changes as `--set` arguments that can be pasted into a shell."""
        arguments = []
        for key, value in self.changes.items():
            as_yaml = json.dumps(value).replace('"', "")
            arguments.append("--set " + shlex.quote(f"{key}={as_yaml}"))
        return " ".join(arguments)

    def includes(self, other: "Remedy") -> bool:
        """Check whether this remedy makes every change that the other makes."""
        return all(key in self.changes and self.changes[key] == value for key, value in other.changes.items())

    def to_json(self) -> dict[str, Any]:
        """Return the remedy as JSON, with its changes under `set`."""
        fields = asdict(self)
        changes = fields.pop("changes")
        return {"set": changes, **fields}


def find_remedies(
    root: Path, settings: Settings, nodes: Sequence[NodeSpec], forecasts: Mapping[StageModels, Forecast]
) -> list[Remedy]:
    """List changes that make all these stages fit, cheapest first: layout, placement, nodes, then training."""
    search = _RemedySearch(root, settings, nodes, forecasts)
    host_is_overfull = search.host_is_overfull()

    candidates = list(search.on_the_same_nodes())
    if host_is_overfull:
        candidates.append(search.fewer_agents())
    if host_is_overfull or not any(candidates):
        candidates.append(search.more_nodes())
    candidates += search.other_training()
    candidates.append(search.shorter_answers())
    if host_is_overfull:
        candidates.append(search.fewer_answers())
        candidates.append(search.more_host_memory())

    remedies: list[Remedy] = []
    for candidate in candidates:
        # A remedy that only adds to an earlier one is no help.
        if candidate and not any(candidate.includes(earlier) for earlier in remedies):
            remedies.append(candidate)
    return remedies


class _RemedySearch:
    """Tries changes of settings on a job that does not fit. A change that does not help gives None."""

    def __init__(
        self, root: Path, settings: Settings, nodes: Sequence[NodeSpec], forecasts: Mapping[StageModels, Forecast]
    ) -> None:
        self.root = root
        self.settings = settings
        self.nodes = nodes
        self.forecasts = forecasts

        #: The tightest first, which is the soonest to rule a change out.
        self.stages = sorted(forecasts, key=lambda stage: -forecasts[stage].share)
        #: The models of each stage that does not fit, by the stage's name.
        self.overfull: dict[str, tuple[PlannedModel, ...]] = {
            stage.name: forecast.workload.models for stage, forecast in forecasts.items() if not forecast.fits
        }
        self.roles = roles_of(forecasts.values())
        self.pool_sizes = pool_sizes(settings.cluster, self.roles)
        self.has_gpus = gpu_count(nodes) > 0

    def host_is_overfull(self) -> bool:
        """Check whether any stage needs more host memory than a node has."""
        for forecast in self.forecasts.values():
            if any(load.site.place == "host" and load.share > 1 for load in forecast.loads):
                return True
        return False

    # Remedies that change only how the job runs.

    def on_the_same_nodes(self) -> Iterator[Remedy | None]:
        """Try other layouts and placements on the nodes that the job has."""
        roles = {name: getattr(self.settings.cluster.roles, name) for name in self.roles}
        yield self._try("Run a smaller layout", {})

        shares_devices = len(self.roles) > len(self.pool_sizes)
        sleeping = {f"roles.{name}.sleep": True for name, role in roles.items() if not role.sleep}
        if shares_devices and sleeping:
            yield self._try("Let roles sleep between their turns", sleeping)

        if not self.has_gpus:
            one_worker = {f"roles.{name}.workers": 1 for name, role in roles.items() if role.worker_count > 1}
            if one_worker:
                yield self._try("Run fewer workers", one_worker)
            return

        sharding = self._use_every_device(self.nodes, share_all=False)
        if sharding:
            yield self._try("Shard over all GPUs", sharding)

        sharing = self._use_every_device(self.nodes, share_all=True)
        if sharing != sharding:
            yield self._try("Let all roles share all GPUs", sharing)

        vllm = self._use_vllm()
        if vllm:
            yield self._try("Sample with vLLM", sharding | vllm)

    def fewer_agents(self) -> Remedy | None:
        """Find the most agents at once that fit, by halving their number."""
        agents = 0
        for forecast in self.forecasts.values():
            sampler = forecast.workload.sampler
            if sampler:
                agents = max(agents, agents_per_engine(sampler, forecast.cluster.roles.sampler, forecast.conditions))

        while agents > 1:
            agents //= 2
            remedy = self._try(f"Run {agents:,} agents at once for each engine", {"agents_at_once": agents})
            if remedy:
                return remedy
        return None

    def _use_every_device(self, nodes: Sequence[NodeSpec], share_all: bool) -> Changes:
        """Return the changes that spread workers over all GPUs or, without GPUs, put one worker on each node.

        With `share_all`, they also put all roles into one pool.
        """
        has_several_pools = len(self.pool_sizes) > 1
        changes: Changes = {}
        if share_all and has_several_pools:
            changes["placement"] = "shared"

        for name in self.roles:
            role = getattr(self.settings.cluster.roles, name)
            wanted: Changes = {}
            if share_all:
                wanted["pool"] = None

            if self.has_gpus:
                wanted["workers"] = "auto"
                if name == "sampler":
                    wanted["tensor_parallel"] = "auto"
            elif has_several_pools and not share_all:  # each role keeps its share of all workers
                share = role.devices / sum(self.pool_sizes.values())
                wanted["workers"] = max(1, int(share * _node_count(nodes)))
            else:
                wanted["workers"] = _node_count(nodes)

            for key, value in wanted.items():
                if value != getattr(role, key):
                    changes[f"roles.{name}.{key}"] = value
        return changes

    def _use_vllm(self) -> Changes:
        """Return the change to vLLM, which can split a model, if a stage samples on GPUs without it."""
        for forecast in self.forecasts.values():
            samples_on_gpus = forecast.workload.sampler and forecast.conditions.on_gpu
            if samples_on_gpus and forecast.cluster.roles.sampler.engine != "vllm":
                return {"roles.sampler.engine": "vllm"}
        return {}

    # Remedies that need other hardware.

    def more_nodes(self) -> Remedy | None:
        """Find the fewest nodes that fit, by doubling and then bisecting.

        The nodes that are added are of the first kind that has the most GPUs.
        """
        kind = max(self.nodes, key=lambda node: node.gpus)
        too_few = kind.count
        enough = kind.count + 1

        remedy = self._try_node_count(kind, enough)
        while remedy is None:
            too_few = enough
            enough *= 2
            if enough > MOST_GROWTH * kind.count:
                return None
            remedy = self._try_node_count(kind, enough)

        while enough - too_few > 1:
            middle = (enough + too_few) // 2
            with_fewer = self._try_node_count(kind, middle)
            if with_fewer:
                enough = middle
                remedy = with_fewer
            else:
                too_few = middle
        return remedy

    def _try_node_count(self, kind: NodeSpec, count: int) -> Remedy | None:
        """Try `count` nodes of one kind, first with the user's pools and then with one pool for all roles."""
        grown = kind.model_copy(update={"count": count})
        nodes = [grown if node is kind else node for node in self.nodes]

        def attempt(share_all: bool) -> Remedy | None:
            changes = {"nodes": _as_setting(nodes), **self._use_every_device(nodes, share_all), **self._use_vllm()}
            return self._try(f"Use {_node_count(nodes)} nodes", changes)

        if not self.pool_sizes:  # there are no workers to spread
            return None
        remedy = attempt(share_all=False)
        if remedy is None and len(self.pool_sizes) > 1:  # sharing makes no difference to a single pool
            remedy = attempt(share_all=True)
        return remedy

    def more_host_memory(self) -> Remedy | None:
        """Try nodes whose host memory holds the present layouts with a margin."""
        needed = peak_bytes(self.forecasts.values(), "host") / (1 - MARGIN) / RAY_KILLS_AT
        gibibytes = math.ceil(needed / GIB)
        size = gibibytes * GIB
        if size > MOST_MEMORY:
            return None

        nodes = []
        for node in self.nodes:
            if (node.available_memory or node.memory) < size:
                node = node.model_copy(update={"memory": size, "available_memory": None})
            nodes.append(node)
        summary = f"Use nodes with {gibibytes} GiB of free host memory"
        return self._try(summary, {"nodes": _as_setting(nodes)}, free_keys=())

    # Remedies that change the model that is trained.

    def other_training(self) -> Iterator[Remedy | None]:
        """Try 16 bits, adapters, an algorithm without a critic, and shorter rows."""
        params = self.settings.params
        if params.precision == "fp32":
            yield self._try_also_on_all_gpus("Compute in 16 bits", {"precision": "bf16"})

        yield from self._adapters()

        for models in self.overfull.values():
            if any(model.role == "critic" for model in models):
                yield self._try_also_on_all_gpus("Do without a critic", {"ppo.algorithm": "reinforce++"})
                break

        if not params.data.max_prompt_length:
            halved = {"data.max_length": params.data.max_length // 2}
            yield self._try_also_on_all_gpus("Halve the length of rows", halved)

    def _adapters(self) -> Iterator[Remedy | None]:
        """Try LoRA in the stages that do not fit. Try QLoRA too, unless LoRA is enough with the user's workers."""
        lora: Changes = {}
        four_bits: Changes = {}
        for stage, models in self.overfull.items():
            for model in models:
                if model.learns and not model.lora:
                    lora[f"{stage}.lora.rank"] = LORA_RANK
                if model.learns and not model.is_quantised:
                    four_bits[f"{stage}.lora.quantize"] = "nf4"

        if lora:
            summary = "Train LoRA adapters"
            remedy = self._try(summary, lora)
            if remedy:
                yield remedy
                return
            yield self._try_on_all_gpus(summary, lora)

        if four_bits:
            yield self._try_also_on_all_gpus("Train LoRA adapters on 4-bit weights", lora | four_bits)

    def shorter_answers(self) -> Remedy | None:
        """Find the longest answers that fit, by halving the limits of the stages that do not."""
        blocks = [block for block, stages in ANSWER_LIMITS.items() if not stages.isdisjoint(self.overfull)]
        limits = self.settings.params.answer_limits(blocks)

        tokens = max(limits.values(), default=0) // 2
        while tokens >= SHORTEST_ANSWERS:
            changes = {key: tokens for key, limit in limits.items() if limit > tokens}
            remedy = self._try(f"Shorten answers to {tokens:,} tokens", changes)
            if remedy:
                return remedy
            tokens //= 2
        return None

    def fewer_answers(self) -> Remedy | None:
        """Find the largest RL step that fits, by halving it."""
        if "ppo" not in self.overfull:
            return None

        answers = self.settings.params.ppo.rollout_batch_size // 2
        while answers >= FEWEST_ANSWERS:
            remedy = self._try(f"Take {answers:,} answers a step", {"ppo.rollout_batch_size": answers})
            if remedy:
                return remedy
            answers //= 2
        return None

    # Planning a change.

    def _try_also_on_all_gpus(self, summary: str, changes: Changes) -> Remedy | None:
        return self._try(summary, changes) or self._try_on_all_gpus(summary, changes)

    def _try_on_all_gpus(self, summary: str, changes: Changes) -> Remedy | None:
        """Try the changes with every role spread over all GPUs, if the job does not run like that already."""
        if not self.has_gpus:
            return None
        spreading = self._use_every_device(self.nodes, share_all=False) | self._use_vllm()
        if not spreading:
            return None
        return self._try(f"{summary}, over all GPUs", spreading | changes)

    def _try(self, summary: str, changes: Changes, free_keys: tuple[str, ...] = ALL_KEYS) -> Remedy | None:
        """Return a remedy of `changes`, plus any that `free_keys` need. Return None if some stage cannot fit."""
        planned: dict[StageModels, Forecast] = {}
        for stage in self.stages:
            forecast = self._plan(changes, stage) or self._plan(changes, stage, free_keys)
            if forecast is None:
                return None
            if forecast.changes:
                changes = {**changes, **forecast.changes}
                planned.clear()  # what was planned without them no longer counts
            else:
                planned[stage] = forecast

        forecasts = []
        for stage in self.stages:
            forecast = planned.get(stage) or self._plan(changes, stage)
            if forecast is None:
                return None
            forecasts.append(forecast)

        settings = self._changed_settings(changes)
        return Remedy(
            changes,
            summary,
            peak_host_bytes=peak_bytes(forecasts, "host"),
            peak_device_bytes=peak_bytes(forecasts, "device"),
            marginal=any(forecast.share > 1 - MARGIN for forecast in forecasts),
            changes_result=settings.params != self.settings.params,
            nodes=_node_count(settings.cluster.nodes or self.nodes),
        )

    def _plan(self, changes: Changes, stage: StageModels, free_keys: tuple[str, ...] = ()) -> Forecast | None:
        """Plan one stage with the changes. Return None if it does not fit."""
        try:
            settings = self._changed_settings(changes)
            nodes = settings.cluster.nodes or self.nodes
            return Scenario(self.root, settings, stage, nodes, free_keys).fastest_that_fits()
        except InputError:  # such as more workers than there are GPUs
            return None

    def _changed_settings(self, changes: Changes) -> Settings:
        params = self.settings.params.model_dump(mode="json")
        cluster = self.settings.cluster.model_dump(mode="json")
        return build_settings(params, cluster, changes)


def _node_count(nodes: Sequence[NodeSpec]) -> int:
    return sum(node.count for node in nodes)


def _as_setting(nodes: Sequence[NodeSpec]) -> list[dict[str, Any]]:
    """Return the nodes as a user would write them under `nodes`."""
    return [{"count": node.count, **node.model_dump(mode="json", exclude_defaults=True)} for node in nodes]
