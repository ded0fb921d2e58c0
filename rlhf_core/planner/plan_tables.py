"""Memory plans as tables for a terminal, and several stages' plans as one answer."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..config.cluster import SamplerRole
from .memory.usage import MARGIN, Load, Site
from .plan import MemoryPlan, site_text, size_text

_PEAKS = ("peak_host_bytes", "peak_device_bytes", "checkpoint_bytes", "disk_bytes")


def tightest_plan(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    return max(plans, key=lambda plan: (not plan.fits, plan.forecast.share))


def other_notes(plans: Sequence[MemoryPlan]) -> list[str]:
    """The notes of the other stages that the tightest one does not have, each with the first stage that has it."""
    seen = set(tightest_plan(plans).notes)
    lines = []
    for plan in plans:
        lines += [f"{plan.stage}: {note}" for note in plan.notes if note not in seen]
        seen.update(plan.notes)
    return lines


def combined_json(plans: Sequence[MemoryPlan]) -> dict[str, Any]:
    """The tightest stage's plan, with the highest peaks of all stages and each stage's verdict."""
    keys = ("fits", "marginal", "limit", "phase", *_PEAKS, "roles", "idle_gpus", "notes")
    return {
        **tightest_plan(plans).to_json(),
        **{key: max(getattr(plan, key) for plan in plans) for key in _PEAKS},
        "stages": {plan.stage: {key: getattr(plan, key) for key in keys} for plan in plans},
    }


def _table(title: str, first: Sequence[str], figures: Sequence[str] = ()) -> Table:
    table = Table(*first, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.min_width = min(len(title), 78)
    for name in figures:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f}" if size else ""


def _fullness(load: Load) -> Text:
    style = "red" if load.share > 1 else "yellow" if load.tightness > 1 - MARGIN else ""
    return Text(f"{load.share:.0%}", style=style)


def _overview(plans: Sequence[MemoryPlan]) -> Table:
    figures = ["host", "GPU", "checkpoint", "disk", "full"]
    table = _table("Peaks of the fullest node and GPU, in GiB", ["stage", "tightest"], figures)
    for plan in plans:
        if load := plan.forecast.tightest:
            peaks = (_gib(getattr(plan, key)) for key in _PEAKS)
            table.add_row(plan.stage, f"{load.site.place}, {load.phase}", *peaks, _fullness(load))
        else:
            table.add_row(plan.stage, "no workers")
    return table


def _layouts(plan: MemoryPlan) -> Table:
    table = _table(f"Workers of {plan.stage}", ["role", "workers", "parameters", "layout"])
    lengths = "those of the prepared data" if plan.forecast.workload.is_measured else "the longest that are allowed"
    table.caption = f"Lengths are {lengths}."
    table.caption_justify = "left"
    for model in plan.forecast.workload.models:
        role = getattr(plan.cluster.roles, model.role)
        if isinstance(role, SamplerRole):
            words: list[str] = [role.engine]
            layout = role.layout()
            if layout.tensor_parallel > 1:
                words.append(f"tensor parallel {layout.tensor_parallel}")
            if role.engine == "vllm" and plan.forecast.conditions.on_gpu:
                words.append(f"{layout.memory_share:.0%} of a GPU")
            words.append(f"{layout.batch_size} answers at a time")
        else:
            words = ["trained" if model.learns else "frozen"]
            if model.lora:
                words = ["QLoRA" if model.lora.quantize else "LoRA"]
            if model.learns or role.zero_stage == 3:
                words.append(f"ZeRO {role.zero_stage}")
            words += [f"{what} offloaded" for what in role.offload if model.learns or what == "parameters"]
            words.append(f"{role.micro_batch_tokens} tokens a pass")
            if model.learns and role.gradient_checkpointing:
                words.append("checkpointing to the host" if role.offload_activations else "checkpointing")
        if not model.shape.packs and "vllm" not in words:
            words.append("padded")
        count = model.shape.elements
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
        table.add_row(model.name, str(role.workers), size, ", ".join(words))
    return table


def _phases(plan: MemoryPlan, site: Site) -> Table:
    owners = [*site.residents, "node"] if site.fixed else list(site.residents)
    title = f"GiB of {site_text(site)}; room for {size_text(site.room)}"
    table = _table(title, ["phase"], [*owners, "total", "full"])
    for load in (load for load in plan.peaks if load.site is site):
        sizes: Counter[str] = Counter()
        for item in plan.items_of(load):
            sizes[item.role] += item.size
        table.add_row(load.phase, *(_gib(sizes[owner]) for owner in owners), _gib(load.used), _fullness(load))
    return table


def plan_tables(plans: Sequence[MemoryPlan]) -> Iterator[RenderableType]:
    """Yield an overview of the stages, then the tightest one's layouts, memory by phase, and peak item by item."""
    if len(plans) > 1:
        yield _overview(plans)
    plan = tightest_plan(plans)
    if load := plan.forecast.tightest:
        yield _layouts(plan)
        yield from (_phases(plan, site) for site in dict.fromkeys(each.site for each in plan.peaks))
        table = _table(f"Tightest: {site_text(load.site)}, {load.phase}", ["role", "what"], ["size"])
        for item in plan.items_of(load):
            if item.size >= 0.01 * load.used:
                table.add_row(item.role, item.what, size_text(item.size))
        yield table


def plan_text(plan: MemoryPlan) -> str:
    console = Console(file=(text := io.StringIO()), width=100, color_system=None)
    console.print(*plan_tables([plan]))
    return text.getvalue() + plan.explain()
