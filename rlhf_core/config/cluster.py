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
    workers: PositiveInt | Auto = Field("auto", description="Processes, one to a device; for the sampler, engines")
    pool: str | None = Field(None, description="Roles that name one pool share its devices; overrides `placement`")
    sleep: bool = Field(False, description="Free the device between this role's turns")

    @property
    def worker_count(self) -> int:
        """The number of workers. The plan resolves `auto` for GPUs, and without them it is one."""
        return 1 if self.workers == "auto" else self.workers

    @property
    def devices(self) -> int:
        return self.worker_count

    def _written(self, layout: type) -> dict[str, Any]:
        """The role's values for the fields of a layout, without those that are on `auto`."""
        values = {field.name: getattr(self, field.name) for field in fields(layout)}
        return {name: value for name, value in values.items() if value != "auto"}


@dataclass(frozen=True)
class Layout:
    """How one model is held and run, with nothing left on `auto`. The defaults are the fastest."""

    zero_stage: int = 0
    offload: Offload = ()
    micro_batch_tokens: int = 4096
    gradient_checkpointing: bool = False
    offload_activations: bool = False


class ModelRole(Role):
    zero_stage: Literal[0, 1, 2, 3] | Auto = Field("auto", description="0 to 3; only 3 shards a model that is frozen")
    offload: Offload | Auto = Field("auto", description="Kept in host memory: a list of `optimizer`, `parameters`")
    micro_batch_tokens: PositiveInt | Auto = Field(
        "auto", description="In one forward pass; a longer answer or pair runs alone"
    )
    gradient_checkpointing: bool | Auto = Field("auto", description="Compute activations again instead of keeping them")
    offload_activations: bool | Auto = Field("auto", description="What checkpointing keeps waits in host memory")

    def layout(self) -> Layout:
        """Resolve the role's settings: what is still on `auto` gets the fastest choice that the others allow."""
        chosen = self._written(Layout)
        offload = chosen.get("offload", ())
        implied = {
            "zero_stage": 3 if "parameters" in offload else 2 if offload else 0,
            "gradient_checkpointing": chosen.get("offload_activations", False),
        }
        return Layout(**implied | chosen)

    @model_validator(mode="after")
    def _offloading_has_what_it_needs(self) -> Self:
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
    """How one of the sampler's engines runs, with nothing left on `auto`. The defaults are those without GPUs."""

    tensor_parallel: int = 1
    batch_size: int = 128
    memory_share: float = 0.5


class SamplerRole(Role):
    sleep: bool = Field(True, description="Free the device between this role's turns")
    engine: Literal["auto", "vllm", "builtin"] = Field("auto", description="`auto` is vLLM where it is installed")
    tensor_parallel: PositiveInt | Auto = Field("auto", description="Devices for each vLLM engine")
    batch_size: PositiveInt | Auto = Field("auto", description="Answers that one engine writes at a time")
    lockstep: bool = Field(False, description="Episodes wait for each other at each turn, so that vLLM repeats exactly")
    memory_share: Share | Auto = Field("auto", description="Share of each GPU that vLLM takes while awake")
    engine_args: dict[str, JsonValue] = Field({}, description="More arguments of vLLM: `{enforce_eager: true}`")
    sync: Literal["auto", "direct", "store"] = Field(
        "auto", description="How weights reach it; `auto` is direct for vLLM, and else Ray's object store"
    )
    sync_bucket_mib: int = Field(128, ge=1, description="Weights sent to the sampler at a time")
    sync_tolerance: float | None = Field(
        None, gt=0, description="Largest mean log-prob gap between sampler and trainer; null follows the precision"
    )

    def layout(self) -> EngineLayout:
        return EngineLayout(**self._written(EngineLayout))

    @property
    def devices(self) -> int:
        return self.worker_count * self.layout().tensor_parallel

    @property
    def needs_vllm(self) -> bool:
        """Whether the settings ask for vLLM, or for something that only vLLM does."""
        return self.engine == "vllm" or self.layout().tensor_parallel > 1 or bool(self.engine_args)

    @field_validator("engine_args")
    @classmethod
    def _not_ours(cls, arguments: dict[str, JsonValue]) -> dict[str, JsonValue]:
        check_engine_args(arguments)
        return arguments

    @model_validator(mode="after")
    def _builtin_is_not_asked_too_much(self) -> Self:
        if self.engine == "builtin" and self.needs_vllm:
            setting = "engine_args" if self.engine_args else "tensor_parallel above 1"
            raise ValueError(f"{setting} needs engine: vllm")
        return self


class Roles(Section):
    policy: ModelRole = ModelRole()
    critic: ModelRole = ModelRole()
    reference: ModelRole = ModelRole()
    reward: ModelRole = ModelRole()
    teacher: ModelRole = ModelRole()
    sampler: SamplerRole = SamplerRole()


class Tracking(Section):
    tensorboard: bool = Field(True, description="Write each step's metrics to `.rlhf/tensorboard`")
    wandb_project: str | None = Field(None, min_length=1, description="Also log to this Weights & Biases project")


class Cluster(Section):
    ray_address: str = Field("local", min_length=1, description="`local` starts a private Ray; or `host:port`")
    placement: Literal["shared", "paired", "apart"] = Field(
        "shared", description="All roles on the same devices; policy with reference, critic with reward; each alone"
    )
    store: str = Field(".rlhf/store", min_length=1, description="Holds checkpoints: a folder, or `s3://bucket/prefix`")
    store_wait_seconds: float = Field(1800.0, ge=0, description="How long a stage waits out an outage of S3")
    git_remote: str | None = Field(None, min_length=1, description="A git remote's name, that rounds are pushed to")
    checkpoint_every_steps: int | None = Field(None, ge=1, description="null is by time: `checkpoint_every_seconds`")
    checkpoint_every_seconds: float = Field(900.0, gt=0, description="Time between checkpoints")
    checkpoint_in_background: bool = Field(
        True, description="Train on while a checkpoint is written, where host memory has room for a copy of it"
    )
    keep_last_checkpoint: bool = Field(True, description="Keep that of a finished RL run, so that it can be extended")
    samples_mib: float = Field(128.0, ge=0, description="Room for the answers of one RL run; 0 keeps none")
    stop_grace_seconds: float = Field(300.0, gt=0, description="After a scheduler's signal, the time to save")
    stall_seconds: float | None = Field(None, gt=0, description="null follows the phase and the pace so far")
    max_restarts: int = Field(3, ge=0, description="Times that a stage starts again after a worker's death or a stall")
    node_wait_seconds: float = Field(600.0, ge=0, description="How long a stage waits for a lost node's replacement")
    reward_timeout_seconds: float = Field(
        120.0, gt=0, description="For a call of a reward function or service, for each 512 answers; or of a judge"
    )
    reward_retries: int = Field(3, ge=0, description="Further tries after a reward service or a judge fails")
    reward_wait_seconds: float = Field(
        3600.0, ge=0, description="How long a stage waits out an outage of a reward service or a judge"
    )
    reward_processes: int = Field(4, ge=1, description="For each reward function that scores answers one by one")
    reward_trial: bool = Field(True, description="Try each reward on a few rows before any model loads")
    judge_requests: int = Field(8, ge=1, description="Requests that a language-model judge is sent at a time")
    episode_timeout_seconds: float = Field(300.0, gt=0, description="For all of an environment's calls in one episode")
    max_failed_episodes: float = Field(
        0.25, ge=0, lt=1, description="A larger share that crash or hang stops the stage"
    )
    nodes: tuple[NodeSpec, ...] = Field(
        (), description="null is detected; or `[{count: 4, gpus: 8, gpu_memory: 80GiB, memory: 2TiB}]`"
    )
    memory_check: Literal["refuse", "warn"] = Field(
        "refuse", description="`warn` starts a stage that does not fit in memory or on disk"
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model")
    tracking: Tracking = Tracking()
    roles: Roles = Roles()

    def with_roles(self, changes: Mapping[str, Mapping[str, Any]]) -> Self:
        """Copy the settings with other values for some roles, given by role and key."""
        roles = {name: getattr(self.roles, name).model_copy(update=values) for name, values in changes.items()}
        return self.model_copy(update={"roles": self.roles.model_copy(update=roles)})

    @field_validator("nodes", mode="before")
    @classmethod
    def _none_one_or_several(cls, value: Any) -> Any:
        return () if value is None else [value] if isinstance(value, dict) else value

    @field_serializer("nodes", mode="wrap")
    def _detected_is_null(self, nodes: tuple[NodeSpec, ...], serialise: Any) -> Any:
        return serialise(nodes) if nodes else None
