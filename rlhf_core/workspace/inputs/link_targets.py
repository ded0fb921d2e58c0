"""Writes `data/links/targets.yaml`, which says what each link stands for: a file, a folder or a commit on the hub.

The stages depend on this file as well as on the links, because DVC sees only a link's content. Without it, a link that
still points at a copy would pass for the original, and DVC would restore a result from its cache before any command of
ours could mend the link.

In this module, `values` are settings as `params.yaml` or a record of DVC holds them.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.algorithms import PREFERENCE_LOSSES
from ...config.documents import value_at
from ...config.params import NO_REWARD, Params
from ...config.reward_kinds import reward_kind_of
from ...config.yaml_files import read_yaml, write_yaml
from ...models.files import is_hub_name, local_path
from ...models.hub_commits import pin_commits, read_commits
from ...stages.table import JOBS, NAMED_LINKS
from ...storage.lineage import TARGETS_FILE
from .user_imports import scoring_sources

#: The setting behind each link, for the links that have just one.
_SETTING_OF_LINK = {
    "template": "model.chat_template",
    "reward": "reward.from",
    "judge": "evaluate.judge.model",
    "dpo_loss": "dpo.loss",
    "ppo_loss": "ppo.loss",
    "ppo_advantage": "ppo.advantage",
    "ppo_environment": "ppo.environment",
    "ppo_teacher": "ppo.teacher",
}
#: The values of those settings that name something built in, and so no target.
_BUILT_IN: dict[str, Collection[str]] = {"reward": [NO_REWARD], "dpo_loss": PREFERENCE_LOSSES}
#: The links that can stand for a model on the hub.
_MODEL_LINKS = ("model", "reward", "judge", "scoring", "ppo_teacher")


@dataclass(frozen=True)
class _LinkSource:
    """A model, file or function that the settings name for a link."""

    link: str
    name: str
    #: It counts only for a model on the hub.
    revision: str = "main"

    @property
    def hub_id(self) -> str:
        """The name under which the commit of a hub model is pinned."""
        return f"{self.name}@{self.revision}"

    def is_on_hub(self, root: Path) -> bool:
        """Return whether this is a model on the hub. A local folder of the same name comes first."""
        is_model = self.link in _MODEL_LINKS and reward_kind_of(self.name) == "model"
        return is_model and is_hub_name(self.name) and not local_path(root, self.name)


def _setting(values: Mapping[str, Any], key: str) -> Any:
    """Look a dotted key up, and return None if it is left out. A record of DVC may keep it as one name."""
    value = values.get(key, value_at(values, key))
    if value is ...:
        return None
    return value


def _sources(values: Mapping[str, Any]) -> list[_LinkSource]:
    """List all that the settings name for the links. `scoring` may have several sources, and any link may have none."""
    sources = [_LinkSource(link, _setting(values, key)) for link, key in _SETTING_OF_LINK.items()]

    sources += [_LinkSource("scoring", source) for source in scoring_sources(values)]

    given_sft_model = _setting(values, "sft.from")
    if given_sft_model:
        sources.append(_LinkSource("model", given_sft_model))
    else:
        sources.append(_LinkSource("model", _setting(values, "model.name"), _setting(values, "model.revision")))

    return [source for source in sources if source.name and source.name not in _BUILT_IN.get(source.link, ())]


def hub_models(root: Path, values: Mapping[str, Any], links: Collection[str] = NAMED_LINKS) -> list[str]:
    """List the models on the hub that the settings name for these links, each as `name@revision`."""
    return [source.hub_id for source in _sources(values) if source.link in links and source.is_on_hub(root)]


def _target_text(root: Path, source: _LinkSource, commits: Mapping[str, str]) -> str:
    """Return a source's name. That of a hub model gets its pinned commit or, if it has none yet, its revision."""
    if not source.is_on_hub(root):
        return source.name
    commit = commits.get(source.hub_id, source.revision)
    return f"{source.name}@{commit}"


def targets_of(root: Path, values: Mapping[str, Any], commits: Mapping[str, str]) -> dict[str, str | None]:
    """Return the content of `targets.yaml` for these settings. A link that stands for nothing gets None."""
    sources = _sources(values)
    targets = {}
    for link in NAMED_LINKS:
        texts = [_target_text(root, source, commits) for source in sources if source.link == link]
        targets[link] = ", ".join(texts) or None
    return targets


def write_targets(root: Path, params: Params) -> None:
    """Write `targets.yaml`, unless it is up to date."""
    targets = targets_of(root, params.model_dump(mode="json"), read_commits(root))
    if params.shared_reward != params.reward.from_:
        # This is all that the `reward` stage knows of the tasks, so that a task's weight retrains no reward model.
        targets["reward"] = "none, since every task has its own"
    path = root / TARGETS_FILE
    if not path.exists() or read_yaml(path) != targets:
        write_yaml(path, targets)


def pin_hub_models(root: Path, params: Params, stage: str | None = None) -> list[str]:
    """Pin each hub model that has no commit yet, and return lines to show the user.

    With a `stage`, only the models that it reads are pinned. Without one, as before a flow, all are.
    """
    links = JOBS[stage].named_links if stage else NAMED_LINKS
    models = hub_models(root, params.model_dump(mode="json"), links)
    lines = pin_commits(root, models, are_loaded=stage not in (None, "prepare"))
    write_targets(root, params)
    return lines
