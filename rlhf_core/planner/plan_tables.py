"""Shows memory plans as tables for a terminal, and joins several stages' plans into one answer."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ..config.cluster import ModelRole, SamplerRole
from .memory.overheads import GIB
from .memory.usage import MARGIN, NODE, Load, Site
from .plan import MemoryPlan, site_text, size_text
from .workload import PlannedModel

#: Attributes of a `MemoryPlan`, which are also keys of its JSON.
_PEAK_KEYS = ("peak_host_bytes", "peak_device_bytes", "checkpoint_bytes", "disk_bytes")
_STAGE_KEYS = ("fits", "marginal", "limit", "phase", *_PEAK_KEYS, "roles", "idle_gpus", "notes")
#: An item with a smaller share of its load is left out of the table.
_LEAST_SHARE_SHOWN = 0.01


def tightest_plan(plans: Sequence[MemoryPlan]) -> MemoryPlan:
    """Return the plan whose memory is fullest. One that does not fit comes before any that does."""
    return max(plans, key=lambda plan: (not plan.fits, plan.forecast.share))


def other_notes(plans: Sequence[MemoryPlan]) -> list[str]:
    """List the notes that the tightest stage does not have, each with the name of the first stage that has it."""
    seen = set(tightest_plan(plans).notes)
    lines = []
    for plan in plans:
        notes = plan.notes
        lines += [f"{plan.stage}: {note}" for note in notes if note not in seen]
        seen.update(notes)
    return lines


def combined_json(plans: Sequence[MemoryPlan]) -> dict[str, Any]:
    """Return the tightest stage's plan as JSON, with the highest peaks of all stages and each stage's verdict."""
    answer = tightest_plan(plans).to_json()
    for key in _PEAK_KEYS:
        answer[key] = max(getattr(plan, key) for plan in plans)

    answer["stages"] = {}
    for plan in plans:
        answer["stages"][plan.stage] = {key: getattr(plan, key) for key in _STAGE_KEYS}
    return answer


def plan_tables(plans: Sequence[MemoryPlan]) -> Iterator[RenderableType]:
    """Yield an overview of the stages, then the tightest one's layouts, memory by phase, and peak item by item."""
    if len(plans) > 1:
        yield _overview_table(plans)

    plan = tightest_plan(plans)
    tightest_load = plan.forecast.tightest
    if tightest_load is None:
        return
    yield _layouts_table(plan)
    for site in plan.sites:
        yield _phases_table(plan, site)
    yield _items_table(plan, tightest_load)


def plan_text(plan: MemoryPlan) -> str:
    """Return one stage's tables and explanation as plain text, for its log."""
    text = io.StringIO()
    console = Console(file=text, width=100, color_system=None)
    console.print(*plan_tables([plan]))
    return text.getvalue() + plan.explain()


def _empty_table(title: str, text_columns: Sequence[str], number_columns: Sequence[str] = ()) -> Table:
    table = Table(*text_columns, title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.min_width = min(len(title), 78)
    for name in number_columns:
        table.add_column(name, justify="right", overflow="fold")
    return table


def _gib_cell(size: float) -> str:
    return f"{size / GIB:,.1f}" if size else ""


def _fullness_cell(load: Load) -> Text:
    if load.share > 1:
        style = "red"
    elif load.tightness > 1 - MARGIN:
        style = "yellow"
    else:
        style = ""
    return Text(f"{load.share:.0%}", style=style)


def _overview_table(plans: Sequence[MemoryPlan]) -> Table:
    title = "Peaks of the fullest node and GPU, in GiB"
    table = _empty_table(title, ["stage", "tightest"], ["host", "GPU", "checkpoint", "disk", "full"])
    for plan in plans:
        load = plan.forecast.tightest
        if load is None:
            table.add_row(plan.stage, "no workers")
            continue
        peaks = [_gib_cell(getattr(plan, key)) for key in _PEAK_KEYS]
        table.add_row(plan.stage, f"{load.site.place}, {load.phase}", *peaks, _fullness_cell(load))
    return table


def _layouts_table(plan: MemoryPlan) -> Table:
    forecast = plan.forecast
    table = _empty_table(f"Workers of {plan.stage}", ["role", "workers", "parameters", "layout"])
    table.caption_justify = "left"
    if forecast.workload.is_measured:
        table.caption = "Lengths are those of the prepared data."
    else:
        table.caption = "Lengths are the longest that are allowed."

    for model in forecast.workload.models:
        role = getattr(forecast.cluster.roles, model.role)
        if isinstance(role, SamplerRole):
            words = _describe_sampler(model, role, forecast.conditions.on_gpu)
        else:
            words = _describe_model(model, role)
        table.add_row(model.name, str(role.workers), _parameters_cell(model.shape.elements), ", ".join(words))
    return table


def _parameters_cell(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M"


def _describe_sampler(model: PlannedModel, role: SamplerRole, on_gpu: bool) -> list[str]:
    layout = role.layout()
    words: list[str] = [role.engine]
    if layout.tensor_parallel > 1:
        words.append(f"tensor parallel {layout.tensor_parallel}")
    if role.engine == "vllm" and on_gpu:
        words.append(f"{layout.memory_share:.0%} of a GPU")
    words.append(f"{layout.batch_size} answers at a time")
    if role.engine != "vllm" and not model.shape.packs:
        words.append("padded")
    return words


def _describe_model(model: PlannedModel, role: ModelRole) -> list[str]:
    if model.is_quantised:
        words = ["QLoRA"]
    elif model.lora:
        words = ["LoRA"]
    elif model.learns:
        words = ["trained"]
    else:
        words = ["frozen"]

    layout = role.layout()
    if model.learns or layout.zero_stage == 3:
        words.append(f"ZeRO {layout.zero_stage}")
    for what in layout.offload:
        if model.learns or what == "parameters":
            words.append(f"{what} offloaded")
    words.append(f"{layout.micro_batch_tokens} tokens a pass")
    if model.learns and layout.gradient_checkpointing:
        words.append("checkpointing to the host" if layout.offload_activations else "checkpointing")
    if not model.shape.packs:
        words.append("padded")
    return words


def _phases_table(plan: MemoryPlan, site: Site) -> Table:
    """Tabulate what each model holds of one site in each phase."""
    owners = list(site.residents)
    if site.node_parts:
        owners.append(NODE)
    title = f"GiB of {site_text(site)}; room for {size_text(site.room)}"
    table = _empty_table(title, ["phase"], [*owners, "total", "full"])

    for load in plan.peaks:
        if load.site is not site:
            continue
        bytes_by_owner: Counter[str] = Counter()
        for item in plan.items_of(load):
            bytes_by_owner[item.role] += item.size
        cells = [_gib_cell(bytes_by_owner[owner]) for owner in owners]
        table.add_row(load.phase, *cells, _gib_cell(load.used), _fullness_cell(load))
    return table


def _items_table(plan: MemoryPlan, load: Load) -> Table:
    table = _empty_table(f"Tightest: {site_text(load.site)}, {load.phase}", ["role", "what"], ["size"])
    for item in plan.items_of(load):
        if item.size >= _LEAST_SHARE_SHOWN * load.used:
            table.add_row(item.role, item.what, size_text(item.size))
    return table
