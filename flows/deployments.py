"""The two deployments of a workspace, and the schedule of its rounds."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError

from rlhf_core import __version__
from rlhf_core.errors import InputError

from .pipeline import pipeline
from .rounds import dpo_round

Schedules = list[DeploymentScheduleCreate]


def parse_schedule(cron: str | None, interval: float | None, none: bool) -> Schedules | None:
    """Turn the options of `rlhf serve` into schedules. With none given, returns None: keep what the server has."""
    if (cron is not None) + (interval is not None) + none > 1:
        raise InputError("Give only one of --cron, --interval and --no-schedule.")
    try:
        if cron is not None:
            return [DeploymentScheduleCreate(schedule=CronSchedule(cron=cron, timezone="UTC"))]
        if interval is not None:
            return [DeploymentScheduleCreate(schedule=IntervalSchedule(interval=timedelta(seconds=interval)))]
    except (ValidationError, ValueError, OverflowError):
        if cron is None:
            raise InputError(f"--interval is {interval:g}, but must be a number of seconds above 0.") from None
        raise InputError(f"--cron: {cron!r} is not a cron expression, such as '0 2 * * *'.") from None
    return [] if none else None


def describe(schedules: Schedules) -> str:
    def one(each: Any) -> str:
        timing = each.schedule
        if hasattr(timing, "interval"):
            when = f"every {timing.interval.total_seconds():g} seconds"
        else:
            when = f"at {getattr(timing, 'cron', None) or timing.rrule} ({timing.timezone or 'UTC'})"
        return when if each.active else f"{when}, but that schedule is paused"

    return f"Rounds run {'; and '.join(map(one, schedules))}." if schedules else "Rounds have no schedule."


async def _kept_schedules(client: PrefectClient, root: Path, name: str) -> Schedules:
    try:
        existing = await client.read_deployment_by_name(name)
    except ObjectNotFound:
        return []
    other = existing.parameters.get("workspace")
    if other == str(root):
        keys = {"schedule", "active", "parameters", "slug"}
        return [DeploymentScheduleCreate(**each.model_dump(include=keys)) for each in existing.schedules]
    if existing.status == "READY":
        raise InputError(f"{name} was served for {other} within the last minute. Give this workspace another --name.")
    return []


async def make_deployments(
    client: PrefectClient, root: Path, name: str, schedules: Schedules | None
) -> tuple[list[RunnerDeployment], Schedules]:
    """Build the deployments of both flows. Returns them, and the schedules that the rounds then have."""
    kept = await _kept_schedules(client, root, f"{dpo_round.name}/{name}")
    schedules = kept if schedules is None else schedules
    pipeline_schedules = await _kept_schedules(client, root, f"{pipeline.name}/{name}")
    deployments = []
    for flow, own in ((pipeline, pipeline_schedules), (dpo_round, schedules)):
        deployment = await flow.ato_deployment(
            name=name,
            parameters={"workspace": str(root)},
            version=__version__,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        deployment.schedules = list(own)
        deployment.work_pool_name = deployment.work_queue_name = None  # `prefect deploy` may have set them
        deployments.append(deployment)
    return deployments, schedules
