"""Chooses what plays a set of tasks: their environments' player, or their agents'."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..datasets.render.renderer import Renderer
from ..environments.episode import EnvironmentSpec
from ..environments.player import Player
from .spec import AgentSpec

if TYPE_CHECKING:
    from .player import AgentPlayer

#: What plays the other side of each task's episodes, by the task's name.
EpisodeSpecs = Mapping[str, EnvironmentSpec | AgentSpec]


def by_kind(specs: EpisodeSpecs) -> list[EpisodeSpecs]:
    """Divide the tasks into those with an environment and those with an agent. A kind with no task is left out."""
    kinds: dict[type, dict[str, EnvironmentSpec | AgentSpec]] = {}
    for task, spec in specs.items():
        kinds.setdefault(type(spec), {})[task] = spec
    return list(kinds.values())


def player_for(specs: Mapping[str, Any], renderer: Renderer) -> "Player | AgentPlayer":
    """Start the player of tasks that are all of one kind."""
    if all(isinstance(spec, EnvironmentSpec) for spec in specs.values()):
        return Player(specs, renderer)

    from .player import AgentPlayer  # it imports the web server

    return AgentPlayer(specs, renderer)
