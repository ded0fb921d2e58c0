"""`cluster.yaml`: how the result is computed. DVC does not track it, so a change here reruns nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, field_serializer, field_validator, model_validator

from .engine_args import check_engine_args
from .hardware import NodeSpec
from .section import Section

Auto = Literal["auto"]
Offload = tuple[Literal["optimizer", "parameters"], ...]
Share = Annotated[float, Field(gt=0, lt=1)]


class Role(Section):
    """The settings that every role has. A role is one job in a stage, such as the policy or the sampler."""

    workers: PositiveInt | Auto = Field("auto", description="Processes, one per device; for the sampler, engines")
    pool: str | None = Field(None, description="Roles in one pool share devices; overrides `placement`")
    sleep: bool = Field(False, description="Free the device between this role's turns")

    @property
    def worker_count(self) -> int:
        """Return the number of workers. On GPUs the plan has replaced `auto`; without GPUs it means one."""
        if self.workers == "auto":
            return 1
        return self.workers

    @property
    def devices(self) -> int:
        """Return the number of devices that the role takes."""
        return self.worker_count

    def _explicit_values(self, layout_class: type) -> dict[str, Any]:
        """Return this role's value for each field of a layout class, leaving out those on `auto`."""
        values = {field.name: getattr(self, field.name) for field in fields(layout_class)}
        return {name: value for name, value in values.items() if value != "auto"}


@dataclass(frozen=True)
class Layout:
    """How one model is sharded and run, with every `auto` resolved. The defaults are the fastest choices."""

    zero_stage: int = 0
    offload: Offload = ()
    micro_batch_tokens: int = 4096
    gradient_checkpointing: bool = False
    offload_activations: bool = False


class ModelRole(Role):
    """The settings of a role that holds a model: the policy, critic, reference, reward model or teacher."""

    zero_stage: Literal[0, 1, 2, 3] | Auto = Field("auto", description="ZeRO stage 0 to 3; only 3 shards frozen models")
    offload: Offload | Auto = Field("auto", description="What stays in host memory: `[optimizer, parameters]`")
    micro_batch_tokens: PositiveInt | Auto = Field(
        "auto", description="Tokens per forward pass; a longer answer or pair runs alone"
    )
    gradient_checkpointing: bool | Auto = Field("auto", description="Recompute activations to save memory")
    offload_activations: bool | Auto = Field("auto", description="Keep checkpointed activations in host memory")

    def layout(self) -> Layout:
        """Return the role's layout. Each setting on `auto` gets the fastest choice that the others allow."""
        values = self._explicit_values(Layout)

        offload = values.get("offload", ())
        if "parameters" in offload:
            values.setdefault("zero_stage", 3)
        elif offload:
            values.setdefault("zero_stage", 2)

        if values.get("offload_activations"):
            values.setdefault("gradient_checkpointing", True)
        return Layout(**values)

    @model_validator(mode="after")
    def _check_offloading(self) -> Self:
        layout = self.layout()
        if "optimizer" in layout.offload and layout.zero_stage == 0:
            raise ValueError("offloading the optimizer needs zero_stage 1, 2 or 3")
        if "parameters" in layout.offload and layout.zero_stage != 3:
            raise ValueError("offloading parameters needs zero_stage 3")
        if layout.offload_activations and not layout.gradient_checkpointing:
            raise ValueError("offload_activations needs gradient_checkpointing")
        return self


@dataclass(frozen=True)
class EngineLayout:
    """How one engine of the sampler runs, with every `auto` resolved. The defaults apply without GPUs."""

    tensor_parallel: int = 1
    batch_size: int = 128
    memory_share: float = 0.5


class SamplerRole(Role):
    """The settings of the role that generates answers, with vLLM or with the built-in engine."""

    sleep: bool = Field(True, description="Free the device between this role's turns")
    engine: Literal["auto", "vllm", "builtin"] = Field(
        "auto", description="`vllm` or `builtin`; `auto` is vLLM if installed"
    )
    tensor_parallel: PositiveInt | Auto = Field("auto", description="Devices per vLLM engine")
    batch_size: PositiveInt | Auto = Field("auto", description="Answers that one engine generates at once")
    lockstep: bool = Field(False, description="Episodes take each turn together, so vLLM repeats exactly")
    memory_share: Share | Auto = Field("auto", description="Share of each GPU that vLLM takes while awake")
    engine_args: dict[str, JsonValue] = Field({}, description="Extra vLLM arguments: `{enforce_eager: true}`")
    sync: Literal["auto", "direct", "store"] = Field(
        "auto", description="Send weights `direct`, or through Ray's object `store`; `auto` is direct for vLLM only"
    )
    sync_bucket_mib: int = Field(128, ge=1, description="MiB of weights sent at once")
    sync_tolerance: float | None = Field(
        None, gt=0, description="Largest mean log-prob gap between sampler and trainer; null follows `precision`"
    )

    def layout(self) -> EngineLayout:
        """Return the layout of one engine. Each setting on `auto` gets its default."""
        return EngineLayout(**self._explicit_values(EngineLayout))

    @property
    def devices(self) -> int:
        """Return the number of devices that all engines take together."""
        return self.worker_count * self.layout().tensor_parallel

    @property
    def needs_vllm(self) -> bool:
        """Return whether the settings ask for vLLM, or for something that only vLLM does."""
        return self.engine == "vllm" or self.layout().tensor_parallel > 1 or bool(self.engine_args)

    @field_validator("engine_args")
    @classmethod
    def _check_engine_args(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        check_engine_args(arguments)
        return arguments

    @model_validator(mode="after")
    def _check_builtin_engine(self) -> Self:
        if self.engine == "builtin" and self.engine_args:
            raise ValueError("engine_args needs engine: vllm")
        if self.engine == "builtin" and self.needs_vllm:
            raise ValueError("tensor_parallel above 1 needs engine: vllm")
        return self


class Roles(Section):
    """The `roles` block: the devices and the memory layout of each role."""

    policy: ModelRole = ModelRole()
    critic: ModelRole = ModelRole()
    reference: ModelRole = ModelRole()
    reward: ModelRole = ModelRole()
    teacher: ModelRole = ModelRole()
    sampler: SamplerRole = SamplerRole()


class Tracking(Section):
    """The `tracking` block: where metrics are logged."""

    tensorboard: bool = Field(True, description="Write each step's metrics to `.rlhf/tensorboard`")
    wandb_project: str | None = Field(None, min_length=1, description="Also log to this Weights & Biases project")


class Cluster(Section):
    """All settings of `cluster.yaml`."""

    ray_address: str = Field("local", min_length=1, description="Ray's `host:port`; `local` starts a private Ray")
    placement: Literal["shared", "paired", "apart"] = Field(
        "shared",
        description="Roles' devices are `shared`, `paired` (policy with reference, critic with reward) or `apart`",
    )
    store: str = Field(
        ".rlhf/store", min_length=1, description="Where checkpoints go: a folder or `s3://bucket/prefix`"
    )
    store_wait_seconds: float = Field(1800.0, ge=0, description="How long to wait out an S3 outage")
    git_remote: str | None = Field(None, min_length=1, description="Push rounds to the git remote of this name")
    checkpoint_every_steps: int | None = Field(None, ge=1, description="Steps between checkpoints; null goes by time")
    checkpoint_every_seconds: float = Field(900.0, gt=0, description="Time between checkpoints")
    checkpoint_in_background: bool = Field(
        True, description="Keep training while a checkpoint is written, if a copy fits in host memory"
    )
    keep_last_checkpoint: bool = Field(True, description="Keep a finished RL run's checkpoint, to extend it later")
    samples_mib: float = Field(128.0, ge=0, description="Space for one RL run's answers; 0 keeps none")
    stop_grace_seconds: float = Field(300.0, gt=0, description="Time to save after a scheduler's signal")
    stall_seconds: float | None = Field(
        None, gt=0, description="Time without progress that is a stall; null adapts to phase and pace"
    )
    max_restarts: int = Field(3, ge=0, description="Restarts of a stage after a worker dies or stalls")
    node_wait_seconds: float = Field(600.0, ge=0, description="How long to wait for a lost node's replacement")
    reward_timeout_seconds: float = Field(
        120.0, gt=0, description="Time limit per judge request, or per 512 answers of a reward function or service"
    )
    reward_retries: int = Field(3, ge=0, description="Retries after a reward service or judge fails")
    reward_wait_seconds: float = Field(
        3600.0, ge=0, description="How long to wait out a reward service or judge outage"
    )
    reward_processes: int = Field(4, ge=1, description="Processes per reward function that scores single answers")
    reward_trial: bool = Field(True, description="Try each reward on a few rows before models load")
    judge_requests: int = Field(8, ge=1, description="Concurrent requests to an LLM judge")
    episode_timeout_seconds: float = Field(
        300.0, gt=0, description="Time limit for an episode's environment or agent, without the policy's time"
    )
    agents_at_once: int = Field(64, ge=1, description="Agents that run at once for each engine of the sampler")
    max_failed_episodes: float = Field(0.25, ge=0, lt=1, description="Stop if a larger share of episodes crash or hang")
    nodes: tuple[NodeSpec, ...] = Field(
        (),
        description="Hardware; empty detects it: `[{count: 4, gpus: 8, gpu_memory: 80GiB, memory: 2TiB}]`",
    )
    memory_check: Literal["refuse", "warn"] = Field(
        "refuse", description="`refuse` a stage that exceeds memory or disk, or only `warn`"
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model")
    tracking: Tracking = Tracking()
    roles: Roles = Roles()

    def with_roles(self, changes: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return a copy with some roles changed. `changes` looks like `{"policy": {"workers": 4}}`."""
        changed_roles = {}
        for name, values in changes.items():
            changed_roles[name] = getattr(self.roles, name).model_copy(update=values)

        roles = self.roles.model_copy(update=changed_roles)
        return self.model_copy(update={"roles": roles})

    @field_validator("nodes", mode="before")
    @classmethod
    def _accept_null_or_one_node(cls, value: Any) -> Any:
        if value is None:
            return ()
        if isinstance(value, dict):
            return [value]
        return value

    @field_serializer("nodes", mode="wrap")
    def _write_no_nodes_as_null(self, nodes: tuple[NodeSpec, ...], serialise: Any) -> Any:
        if not nodes:
            return None
        return serialise(nodes)
