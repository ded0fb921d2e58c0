"""Builds a workspace's Prefect deployments, and the schedule of its rounds."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from prefect.client.orchestration import PrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import EntrypointType, RunnerDeployment
from prefect.exceptions import ObjectNotFound

from rlhf_core import __version__
from rlhf_core.errors import InputError

from .pipeline import pipeline
from .rounds import dpo_round
from .sweeps import sweep

Schedules = list[DeploymentScheduleCreate]


def parse_schedule(cron: str | None, interval: float | None, no_schedule: bool) -> Schedules | None:
    """Turn the options of `rlhf serve` into schedules. With no option it returns None, which keeps the server's."""
    are_given = [cron is not None, interval is not None, no_schedule]
    if are_given.count(True) > 1:
        raise InputError("Give only one of --cron, --interval and --no-schedule.")

    if cron is not None:
        try:
            return [DeploymentScheduleCreate(schedule=CronSchedule(cron=cron, timezone="UTC"))]
        except (ValueError, OverflowError):
            raise InputError(f"--cron: {cron!r} is not a cron expression, such as '0 2 * * *'.") from None

    if interval is not None:
        try:
            return [DeploymentScheduleCreate(schedule=IntervalSchedule(interval=timedelta(seconds=interval)))]
        except (ValueError, OverflowError):
            raise InputError(f"--interval is {interval:g}, but must be a number of seconds above 0.") from None

    if no_schedule:
        return []
    return None


def _describe_timing(timing: Any) -> str:
    """Describe an interval, a cron expression or a recurrence rule."""
    if hasattr(timing, "interval"):
        return f"every {timing.interval.total_seconds():g} seconds"
    rule = getattr(timing, "cron", None) or timing.rrule
    return f"at {rule} ({timing.timezone or 'UTC'})"


def describe_schedules(schedules: Schedules) -> str:
    """Return a sentence that says when rounds run."""
    if not schedules:
        return "Rounds have no schedule."

    descriptions = []
    for schedule in schedules:
        description = _describe_timing(schedule.schedule)
        if not schedule.active:
            description += ", but that schedule is paused"
        descriptions.append(description)
    return f"Rounds run {'; and '.join(descriptions)}."


async def _existing_schedules(client: PrefectClient, root: Path, name: str) -> Schedules:
    """Return the schedules that the server has for this workspace's deployment.

    Raises `InputError` if another workspace is being served under that name.
    """
    try:
        deployment = await client.read_deployment_by_name(name)
    except ObjectNotFound:
        return []

    workspace = deployment.parameters.get("workspace")
    if workspace == str(root):
        fields = {"schedule", "active", "parameters", "slug"}
        return [DeploymentScheduleCreate(**schedule.model_dump(include=fields)) for schedule in deployment.schedules]

    if deployment.status == "READY":
        raise InputError(
            f"{name} was served for {workspace} within the last minute. Give this workspace another --name."
        )
    return []


async def _build_deployment(flow: Any, root: Path, name: str, schedules: Schedules) -> RunnerDeployment:
    deployment = await flow.ato_deployment(
        name=name,
        parameters={"workspace": str(root)},
        version=__version__,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    deployment.schedules = list(schedules)
    # `prefect deploy` may have set these.
    deployment.work_pool_name = None
    deployment.work_queue_name = None
    return deployment


async def make_deployments(
    client: PrefectClient, root: Path, name: str, round_schedules: Schedules | None
) -> tuple[list[RunnerDeployment], Schedules]:
    """Build the deployments of all flows. Returns them, and the schedules that the rounds then have."""
    existing_round_schedules = await _existing_schedules(client, root, f"{dpo_round.name}/{name}")
    if round_schedules is None:
        round_schedules = existing_round_schedules
    pipeline_schedules = await _existing_schedules(client, root, f"{pipeline.name}/{name}")
    sweep_schedules = await _existing_schedules(client, root, f"{sweep.name}/{name}")

    deployments = [
        await _build_deployment(pipeline, root, name, pipeline_schedules),
        await _build_deployment(dpo_round, root, name, round_schedules),
        await _build_deployment(sweep, root, name, sweep_schedules),
    ]
    return deployments, round_schedules
