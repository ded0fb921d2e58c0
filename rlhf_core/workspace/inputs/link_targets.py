"""`data/links/targets.yaml`: which file, folder or commit on the hub each link stands for. Stages depend on it too.

DVC sees only a link's content. Without this file, a link that still points at a copy would pass for the original, and
DVC would restore a result from its cache before any command of ours could mend the link.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...config.algorithms import PREFERENCE_LOSSES
from ...config.documents import value_at
from ...config.params import NO_REWARD, Params
from ...config.reward_kinds import kind_of
from ...config.yaml_files import read_yaml, write_yaml
from ...models.files import is_hub_name, local_path
from ...models.hub_commits import pin_commits, read_commits
from ...stages.table import JOBS, NAMED_LINKS
from ...storage.lineage import TARGETS_FILE

#: The links that one setting names.
_SETTINGS = {
    "template": "model.chat_template",
    "reward": "reward.from",
    "judge": "evaluate.judge.model",
    "dpo_loss": "dpo.loss",
    "ppo_loss": "ppo.loss",
    "ppo_advantage": "ppo.advantage",
    "ppo_environment": "ppo.environment",
    "ppo_teacher": "ppo.teacher",
}
#: The links that can stand for a model on the hub.
_MODELS = ("model", "reward", "judge", "scoring", "ppo_teacher")


def _setting(values: Mapping[str, Any], key: str) -> Any:
    """Look a setting up, in `params.yaml` or in a record of DVC, which keeps a dotted key as one name."""
    value = values.get(key, value_at(values, key))
    return None if value is ... else value


def _sources(values: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """What the settings name for each link, each as a name and the revision that it would have on the hub."""
    sources = {link: [(_setting(values, key), "main")] for link, key in _SETTINGS.items()}
    sources["scoring"] = [(extra["source"], "main") for extra in _setting(values, "scoring.extra") or ()]
    if given := _setting(values, "sft.from"):
        sources["model"] = [(given, "main")]
    else:
        sources["model"] = [(_setting(values, "model.name"), _setting(values, "model.revision"))]
    built_in = {"reward": [NO_REWARD], "dpo_loss": PREFERENCE_LOSSES}
    return {
        link: [(name, revision) for name, revision in named if name and name not in built_in.get(link, ())]
        for link, named in sources.items()
    }


def _is_on_the_hub(root: Path, link: str, name: str) -> bool:
    return link in _MODELS and kind_of(name) == "model" and is_hub_name(name) and not local_path(root, name)


def hub_models(root: Path, values: Mapping[str, Any], links: Collection[str] = NAMED_LINKS) -> list[str]:
    """The models on the hub that these settings name, each as `name@revision`."""
    return [
        f"{name}@{revision}"
        for link, named in _sources(values).items()
        for name, revision in named
        if link in links and _is_on_the_hub(root, link, name)
    ]


def targets_of(root: Path, values: Mapping[str, Any], commits: Mapping[str, str]) -> dict[str, str | None]:
    """Say what each link stands for under these settings."""

    def spelled(link: str, name: str, revision: str) -> str:
        if not _is_on_the_hub(root, link, name):
            return name
        return f"{name}@{commits.get(f'{name}@{revision}', revision)}"

    sources = _sources(values)
    return {link: ", ".join(spelled(link, *source) for source in sources[link]) or None for link in NAMED_LINKS}


def write_targets(root: Path, params: Params) -> None:
    targets = targets_of(root, params.model_dump(mode="json"), read_commits(root))
    path = root / TARGETS_FILE
    if not path.exists() or read_yaml(path) != targets:
        write_yaml(path, targets)


def pin_hub_models(root: Path, params: Params, stage: str | None = None) -> list[str]:
    """Fix the commit of each hub model that has none yet: of all before a flow, or of those that a `stage` reads."""
    links = JOBS[stage].named_links if stage else NAMED_LINKS
    models = hub_models(root, params.model_dump(mode="json"), links)
    lines = pin_commits(root, models, are_loaded=stage not in (None, "prepare"))
    write_targets(root, params)
    return lines
