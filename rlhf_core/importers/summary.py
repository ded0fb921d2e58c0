"""Writes the summary that `rlhf import` prints."""

from ..config.files import CLUSTER_FILE, PARAMS_FILE
from .leftovers import OpenVariable
from .shell_words import COMMAND_OUTPUT, PLACEHOLDER
from .translation import Translation

JOB_NAMES = {"sft": "SFT", "reward": "reward-model", "dpo": "DPO", "ppo": "PPO"}
#: How to show the open variables that have no name in the script.
LABELS = {COMMAND_OUTPUT: "$(...)", PLACEHOLDER: "<placeholder>"}
MODEL_KEYS = ("model.name", "sft.from", "reward.from")


def summarise(translation: Translation, backups: list[str], in_workspace: bool) -> str:
    """Return what was written, what was left out, what to check, and what to do next."""
    job = f"{translation.tool} {JOB_NAMES[translation.stage]}"
    lines = [f"Wrote {PARAMS_FILE} and {CLUSTER_FILE} for this {job} job."]
    if backups:
        lines.append(f"The previous settings are in {' and '.join(backups)}.")

    dropped_rows = [(dropped.flag, dropped.reason or "") for dropped in translation.dropped]
    lines += _table("Not carried over:", dropped_rows)

    variable_rows = []
    for variable in translation.variables:
        label = LABELS.get(variable.name, f"${variable.name}")
        variable_rows.append((label, _describe_use(translation, variable)))
    lines += _table("Shell variables left to fill in:", variable_rows)

    lines += _table("Check:", [("-", note) for note in translation.notes])

    steps = _next_steps(translation, in_workspace)
    lines += _table("Next:", [(f"{number}.", step) for number, step in enumerate(steps, 1)])
    return "\n".join(lines)


def _table(title: str, rows: list[tuple[str, str]]) -> list[str]:
    """Return the lines of a two-column table under a title, or none if there are no rows."""
    if not rows:
        return []

    width = max(len(left) for left, _ in rows)
    lines = ["", title]
    for left, right in rows:
        lines.append(f"  {left:<{width}}  {right}".rstrip())
    return lines


def _keys_with_placeholder(translation: Translation, variable: OpenVariable) -> list[str]:
    """Return the settings whose value shows the variable as `<NAME>`."""
    return [key for key in variable.settings if f"<{variable.name}>" in str(translation.changes[key])]


def _describe_use(translation: Translation, variable: OpenVariable) -> str:
    """Say which flags hold an open variable, and which settings the user therefore has to fill in."""
    if not variable.flags:
        return "stands among the flags, and any that it holds were not read"

    flags = ", ".join(variable.flags)
    if not variable.settings:
        return f"{flags} -> no setting, so there is nothing to fill in"

    keys = _keys_with_placeholder(translation, variable)
    if keys:
        return f"{flags} -> {', '.join(keys)}, written as <{variable.name}>"

    assumed = ", ".join(f"{key} (now {translation.changes[key]})" for key in variable.settings)
    return f"{flags} -> {assumed}"


def _next_steps(translation: Translation, in_workspace: bool) -> list[str]:
    missing_models = []
    for variable in translation.variables:
        for key in _keys_with_placeholder(translation, variable):
            if key in MODEL_KEYS and key not in missing_models:
                missing_models.append(key)

    plan = f"rlhf plan {translation.stage}"
    for key in missing_models:
        plan += f" --set {key}=..."

    steps = [f"See whether it fits in memory: {plan}"]
    if not in_workspace:
        steps.append("Make a workspace, and copy both files into it: rlhf init DIR --blank")
    steps.append(f"Train: rlhf run {translation.stage}")
    return steps
