"""How a stage's prompts are answered: in one turn, or as episodes of `ppo.environment`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..cluster.worker_group import Pending
from ..config.files import Settings
from ..datasets.prepared import Record
from ..datasets.render.renderer import Renderer
from ..environments.episode import EnvironmentSpec
from ..environments.failures import Failures
from ..environments.player import Player
from ..errors import InputError
from ..runtime.imports import local_modules
from ..stage_inputs.context import Context
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory, Transcript
from ..workers.remote_sampler import RemoteSampler
from .sync_check import requests_for

Samples = list[list[Trajectory]]


def environment_of(root: Path, settings: Settings) -> EnvironmentSpec:
    ppo, root = settings.params.ppo, root.resolve()
    files = {path: path.read_bytes() for path in local_modules(root, str(ppo.environment))}
    limits = ppo.max_turns, settings.params.data.prompt_limit, settings.cluster.episode_timeout_seconds
    return EnvironmentSpec(str(ppo.environment), root, files, *limits)


def check_environment(root: Path, settings: Settings, renderer: Renderer, records: Sequence[Record]) -> None:
    """Import the environment, and refuse one that can open an episode on none of these prompts."""
    with closing(Player(environment_of(root, settings), renderer)) as player:
        problems = map(player.try_out, requests_for(records, 0, 1, settings.params.seed))
        if (first := next(problems, None)) and all(problems):
            raise InputError(first)


def _transcripts(samples: Samples) -> list[Transcript]:
    return [each.transcript for drawn in samples for each in drawn if each.transcript]


class AnswerGenerator:
    def __init__(self, context: Context, renderer: Renderer, max_new_tokens: int, temperature: float) -> None:
        self.sampling = SamplingOptions(max_new_tokens, temperature, renderer.stop_ids, with_text=True)
        settings = Settings(context.params, context.cluster)
        self.environment = environment_of(context.root, settings) if context.plays_episodes else None
        self.failures = Failures(context.cluster.max_failed_episodes, context.report)

    def start(self, sampler: RemoteSampler, requests: Sequence[SamplingRequest]) -> Pending[Samples]:
        return sampler.start(requests, self.sampling, self.environment)

    def checked(self, samples: Samples) -> Samples:
        """Count the failed episodes, and raise if they are too many."""
        self.failures.count(_transcripts(samples))
        return samples

    def would_stop(self, samples: Samples) -> bool:
        return self.failures.are_too_many(_transcripts(samples))

    def __call__(self, sampler: RemoteSampler, requests: Sequence[SamplingRequest]) -> Samples:
        return self.checked(self.start(sampler, requests).result())
