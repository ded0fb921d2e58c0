"""What `rlhf import` prints."""

from ..config.files import CLUSTER_FILE, PARAMS_FILE
from .shell_words import COMMAND_OUTPUT
from .translation import OpenVariable, Translation

JOBS = {"sft": "SFT", "reward": "reward-model", "dpo": "DPO", "ppo": "PPO"}
LABELS = {COMMAND_OUTPUT: "$(...)", "placeholder": "<placeholder>"}


def _table(title: str, rows: list[tuple[str, str]]) -> list[str]:
    width = max((len(left) for left, _ in rows), default=0)
    return ["", title, *(f"  {left:<{width}}  {right}".rstrip() for left, right in rows)] if rows else []


def _is_marked(translation: Translation, variable: OpenVariable, key: str) -> bool:
    return f"<{variable.name}>" in str(translation.changes[key])


def _where_it_goes(translation: Translation, variable: OpenVariable) -> str:
    if not variable.flags:
        return "stands among the flags, and any that it holds were not read"
    if not variable.settings:
        return f"{', '.join(variable.flags)} -> no setting, so there is nothing to fill in"
    marked = [key for key in variable.settings if _is_marked(translation, variable, key)]
    if marked:
        return f"{', '.join(variable.flags)} -> {', '.join(marked)}, written as <{variable.name}>"
    assumed = ", ".join(f"{key} (now {translation.changes[key]})" for key in variable.settings)
    return f"{', '.join(variable.flags)} -> {assumed}"


def _next_steps(translation: Translation, in_workspace: bool) -> list[tuple[str, str]]:
    stage = translation.stage
    models = {
        key: None
        for variable in translation.variables
        for key in variable.settings
        if key in ("model.name", "sft.from", "reward.from") and _is_marked(translation, variable, key)
    }
    plan = f"rlhf plan {stage}" + "".join(f" --set {key}=..." for key in models)
    steps = [f"See whether it fits in memory: {plan}"]
    if not in_workspace:
        steps.append("Make a workspace, and copy both files into it: rlhf init DIR --blank")
    return [(f"{number}.", step) for number, step in enumerate([*steps, f"Train: rlhf run {stage}"], 1)]


def summarise(translation: Translation, backups: list[str], in_workspace: bool) -> str:
    lines = [f"Wrote {PARAMS_FILE} and {CLUSTER_FILE} for this {translation.tool} {JOBS[translation.stage]} job."]
    if backups:
        lines.append(f"The previous settings are in {' and '.join(backups)}.")
    lines += _table("Not carried over:", [(each.flag, each.reason or "") for each in translation.dropped])
    lines += _table(
        "Shell variables left to fill in:",
        [(LABELS.get(each.name, f"${each.name}"), _where_it_goes(translation, each)) for each in translation.variables],
    )
    lines += _table("Check:", [("-", note) for note in translation.notes])
    lines += _table("Next:", _next_steps(translation, in_workspace))
    return "\n".join(lines)
