"""Has the sampler answer prompts: in one turn, or as episodes of `ppo.environment`."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from ..cluster.worker_group import Pending
from ..config.files import Settings
from ..config.tasks import longest_answer
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..environments.episode import EnvironmentSpec
from ..environments.failures import FailureCounter
from ..environments.player import Player
from ..errors import InputError, RunError
from ..runtime.imports import local_modules
from ..stage_inputs.context import Context
from ..trajectories import Group, SamplingOptions, SamplingRequest, Trajectory, Transcript
from ..workers.remote_sampler import RemoteSampler

#: The sampled answers to each prompt.
Samples = list[list[Trajectory]]


def flattened(samples: Sequence[Sequence[Trajectory]]) -> list[Trajectory]:
    """List the answers to all prompts, in order."""
    return [sample for answers in samples for sample in answers]


def requests_for(records: Sequence[PreparedRow], first: int, samples: int, *seed: int) -> list[SamplingRequest]:
    """Make a request for `samples` answers to each prompt. The prompts are numbered from `first`.

    Each answer's seed comes from `seed` and its prompt's number, so it does not matter which worker writes it.
    """
    requests = []
    for number, record in enumerate(records, start=first):
        seeds = np.random.SeedSequence([*seed, number]).generate_state(samples).tolist()
        requests.append(SamplingRequest(record.group.prompt, seeds, record.prompt, record.tools, record.fields))
    return requests


def as_groups(records: Sequence[PreparedRow], samples: Sequence[Sequence[Trajectory]]) -> list[Group]:
    """Put each prompt and its sampled answers into a group, which is what a model reads."""
    return [_as_group(record, answers) for record, answers in zip(records, samples, strict=True)]


def _as_group(record: PreparedRow, samples: Sequence[Trajectory]) -> Group:
    """Make one group.

    The episodes of a prompt may begin differently. The group's prompt is then what they share, and the rest of each
    episode's prompt becomes an untrained start of its answer.
    """
    prompts = [sample.prompt or record.group.prompt for sample in samples]
    shared = list(os.path.commonprefix(prompts))  # noqa: RUF071 (of lists)
    if not shared:
        raise RunError("Two episodes of one prompt begin with different roles, so they cannot be compared.")

    rests = [prompt[len(shared) :] for prompt in prompts]
    if not any(rests) and all(sample.trained is None for sample in samples):
        return Group(shared, [sample.tokens for sample in samples])

    answers = []
    masks = []
    for rest, sample in zip(rests, samples, strict=True):
        answers.append(np.concatenate([np.array(rest, dtype=np.int32), sample.tokens]))
        masks.append(np.concatenate([np.zeros(len(rest), dtype=bool), sample.mask]))
    return Group(shared, answers, masks)


def environment_of(root: Path, settings: Settings) -> EnvironmentSpec:
    """Describe `ppo.environment` for the sampler's workers. It includes the code, since they may lack the files."""
    root = root.resolve()
    name = str(settings.params.ppo.environment)
    files = {path: path.read_bytes() for path in local_modules(root, name)}
    return EnvironmentSpec(
        name,
        root,
        files,
        settings.params.ppo.max_turns,
        settings.params.data.prompt_limit,
        settings.cluster.episode_timeout_seconds,
    )


def check_environment(root: Path, settings: Settings, renderer: Renderer, records: Sequence[PreparedRow]) -> None:
    """Import the environment, and refuse it if it cannot open an episode on any of these prompts."""
    problems = []
    with closing(Player(environment_of(root, settings), renderer)) as player:
        for request in requests_for(records, 0, 1, settings.params.seed):
            problem = player.try_out(request)
            if not problem:
                return
            problems.append(problem)
    if problems:
        raise InputError(problems[0])


def _transcripts(samples: Samples) -> list[Transcript]:
    return [sample.transcript for sample in flattened(samples) if sample.transcript]


class AnswerGenerator:
    """Samples a stage's answers or episodes, and stops the stage if too many episodes fail."""

    def __init__(
        self, context: Context, renderer: Renderer, temperature: float, top_p: float = 1.0, top_k: int | None = None
    ) -> None:
        limit = longest_answer(context.tasks)
        self.options = SamplingOptions(limit, temperature, renderer.stop_ids, with_text=True, top_p=top_p, top_k=top_k)
        self.failures = FailureCounter(context.cluster.max_failed_episodes, context.report)
        self.environment: EnvironmentSpec | None = None
        if context.plays_episodes:
            self.environment = environment_of(context.root, Settings(context.params, context.cluster))

    def generate(self, sampler: RemoteSampler, requests: Sequence[SamplingRequest]) -> Samples:
        """Sample the answers, and wait for them."""
        samples = self.start(sampler, requests).result()
        self.count_failures(samples)
        return samples

    def start(self, sampler: RemoteSampler, requests: Sequence[SamplingRequest]) -> Pending[Samples]:
        """Start to sample the answers. Pass the result to `count_failures`."""
        return sampler.start(requests, self.options, self.environment)

    def count_failures(self, samples: Samples) -> None:
        """Count the failed episodes, and raise a `RunError` if there are too many."""
        self.failures.count(_transcripts(samples))

    def has_too_many_failures(self, samples: Samples) -> bool:
        """Return whether these samples would stop the run."""
        return self.failures.are_too_many(_transcripts(samples))
