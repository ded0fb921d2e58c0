"""Every place where we reach past the public interfaces of Ray and DeepSpeed. Check them when either is upgraded."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

RAY_WORKER_MODULE = "ray._private.workers.default_worker"


@contextmanager
def loopback_node() -> Iterator[None]:
    """Make the Ray nodes that start inside bind to loopback and run no API server.

    Ray has no setting for the second. That server asks cloud metadata addresses which provider it runs on, even
    with the dashboard and usage statistics turned off.
    """
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def private_node(worker_script: str | None) -> AbstractContextManager[Any]:
    """Make the Ray that starts inside run no autoscaler, and start its workers with this script if one is given."""
    from ray._private.parameter import RayParams

    options = {"no_monitor": True, "worker_path": worker_script}
    return mock.patch("ray._private.parameter.RayParams", functools.partial(RayParams, **options))


def without_uv_upload() -> AbstractContextManager[Any]:
    """Keep Ray from shipping the workspace, models and all, to each worker, as it does under `uv run`."""
    return mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def adapt_deepspeed() -> None:
    """Skip an extension that training does not use, and allow fp16 on every CPU."""
    import deepspeed

    # Only an extension for inference looks here. Filling this in takes a second, and building that most of a minute.
    deepspeed.ops.__compatible_ops__ = {}
    accelerator = deepspeed.accelerator.get_accelerator()
    if accelerator.device_name() == "cpu":
        accelerator.is_fp16_supported = lambda: True


def half_precision_optimizer(optimizer_class: type) -> AbstractContextManager[Any]:
    """Make the DeepSpeed engines that start inside take 16-bit steps without ZeRO with this class."""
    return mock.patch("deepspeed.runtime.engine.FP16_UnfusedOptimizer", optimizer_class)


def set_loss_scale(engine: Any, scale: float) -> None:
    """Set fp16's loss scale, whose setting DeepSpeed ignores without ZeRO."""
    if hasattr(engine.optimizer, "loss_scale_config"):
        engine.optimizer.loss_scale_config.cur_scale = scale


def link_moments(engine: Any) -> None:
    """Link parameters to Adam's moments. ZeRO 1 and 2 do so after the first group's step, and miss the other group."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()
