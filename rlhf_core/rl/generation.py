"""Has the sampler answer prompts: in one turn, or as episodes of their task's environment or agent."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..agents.players import EpisodeSpecs, by_kind, player_for
from ..agents.spec import AgentSpec
from ..cluster.worker_group import Pending
from ..config.files import Settings
from ..config.tasks import Task, longest_answer
from ..datasets.prepared import PreparedRow
from ..datasets.render.renderer import Renderer
from ..environments.episode import EnvironmentSpec
from ..environments.failures import FailureCounter
from ..environments.server_files import files_with_servers
from ..errors import InputError
from ..runtime.command_files import command_files
from ..stage_inputs.context import Context
from ..trajectories import Branch, Group, SamplingOptions, SamplingRequest, Trajectory, Transcript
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
        request = SamplingRequest(record.group.prompt, seeds, record.prompt, record.tools, record.fields, record.task)
        requests.append(request)
    return requests


def as_groups(records: Sequence[PreparedRow], samples: Sequence[Sequence[Trajectory]]) -> list[Group]:
    """Put each prompt and its sampled answers into a group, which is what a model reads."""
    return [_as_group(record, answers) for record, answers in zip(records, samples, strict=True)]


def _as_group(record: PreparedRow, samples: Sequence[Trajectory]) -> Group:
    """Make one group.

    The episodes of a prompt may begin differently. The group's prompt is then what they share, and the rest of each
    episode's prompt becomes an untrained start of its answer. If they share nothing, the group's prompt is the first
    token of one, and an episode that begins with another token is a branch from nothing.
    """
    prompts = [sample.prompt or record.group.prompt for sample in samples]
    shared = list(os.path.commonprefix(prompts)) or prompts[0][:1]  # noqa: RUF071 (of lists)
    is_plain = all(sample.trained is None and not sample.branches for sample in samples)
    if is_plain and all(prompt == shared for prompt in prompts):
        return Group(shared, [sample.tokens for sample in samples])

    answers = []
    masks = []
    branches: list[Sequence[Branch]] = []
    for prompt, sample in zip(prompts, samples, strict=True):
        if prompt[0] == shared[0]:
            rest = prompt[len(shared) :]
            branches.append(sample.branches)
        else:
            rest = prompt
            branches.append([Branch(1, -1), *(branch.shifted(1) for branch in sample.branches)])
        answers.append(np.concatenate([np.array(rest, dtype=np.int32), sample.tokens]))
        masks.append(np.concatenate([np.zeros(len(rest), dtype=bool), sample.mask]))
    return Group(shared, answers, masks, branches if any(branches) else None)


def environments_of(root: Path, settings: Settings, tasks: Iterable[Task]) -> EpisodeSpecs:
    """Describe each task's environment or agent for the sampler's workers, with its code, which they may lack."""
    root = root.resolve()
    specs: dict[str, EnvironmentSpec | AgentSpec] = {}
    for task in tasks:
        if task.environment:
            specs[task.name] = _environment_spec(root, settings, task)
        elif task.agent:
            specs[task.name] = _agent_spec(root, settings, task)
    return specs


def _environment_spec(root: Path, settings: Settings, task: Task) -> EnvironmentSpec:
    assert task.environment
    files = {path: path.read_bytes() for path in files_with_servers(root, task.environment)}
    return EnvironmentSpec(
        task.environment,
        root,
        files,
        task.max_turns,
        settings.params.data.prompt_limit,
        settings.cluster.episode_timeout_seconds,
        task.max_turn_tokens,
    )


def _agent_spec(root: Path, settings: Settings, task: Task) -> AgentSpec:
    assert task.agent
    params = settings.params
    has_other_signal = params.is_scored(replace(task, agent=None)) or params.ppo.needs.teacher
    return AgentSpec(
        command=task.agent,
        root=root,
        files={path: path.read_bytes() for path in command_files(root, task.agent)},
        max_turns=task.max_turns,
        max_turn_tokens=task.max_turn_tokens,
        prompt_limit=params.data.prompt_limit,
        seconds=settings.cluster.episode_timeout_seconds,
        at_once=settings.cluster.agents_at_once,
        gives_only_reward=not has_other_signal,
        needs_time_order=params.ppo.needs.discounts or bool(params.ppo.advantage),
    )


def check_environment(
    root: Path, settings: Settings, task: Task, renderer: Renderer, records: Sequence[PreparedRow]
) -> None:
    """Load a task's environment or agent, and refuse it if it cannot open an episode on any of these prompts."""
    problems = []
    with closing(player_for(environments_of(root, settings, [task]), renderer)) as player:
        for request in requests_for(records, 0, 1, settings.params.seed):
            problem = player.try_out(request)
            if not problem:
                return
            problems.append(problem)
    if problems:
        raise InputError(problems[0])


def _transcripts_by_task(samples: Samples) -> dict[str, list[Transcript]]:
    transcripts: dict[str, list[Transcript]] = {}
    for sample in flattened(samples):
        if sample.transcript:
            transcripts.setdefault(sample.transcript.task, []).append(sample.transcript)
    return transcripts


def _merged(calls: Sequence[tuple[list[int], Pending[Samples]]]) -> Pending[Samples]:
    """Put the results of several calls in order. Each call comes with the places of its requests among all."""

    def gather(wait: Callable[[Pending[Samples]], Samples]) -> Samples:
        by_place: dict[int, list[Trajectory]] = {}
        for places, call in calls:
            by_place.update(zip(places, wait(call), strict=True))
        return [by_place[place] for place in sorted(by_place)]

    return Pending(result=lambda: gather(lambda call: call.result()), unwatched=lambda: gather(Pending.from_thread))


class AnswerGenerator:
    """Samples answers or episodes, each as its task says, and stops the stage if too many episodes fail."""

    def __init__(
        self, context: Context, renderer: Renderer, temperature: float, top_p: float = 1.0, top_k: int | None = None
    ) -> None:
        longest = longest_answer(context.tasks)
        self.options = SamplingOptions(longest, temperature, renderer.stop_ids, True, top_p, top_k)
        self.limits = {task.name: task.max_new_tokens for task in context.tasks}
        self.environments = environments_of(context.root, Settings(context.params, context.cluster), context.tasks)
        # Each task has a count of its own, so that a small task's failures do not vanish among the others' episodes.
        self.failures = {}
        for task in self.environments:
            self.failures[task] = FailureCounter(context.cluster.max_failed_episodes, context.report)

    def generate(self, sampler: RemoteSampler, requests: Sequence[SamplingRequest]) -> Samples:
        """Sample the answers, and wait for them."""
        samples = self.start(sampler, requests).result()
        self.count_failures(samples)
        return samples

    def start(self, sampler: RemoteSampler, requests: Sequence[SamplingRequest]) -> Pending[Samples]:
        """Start to sample the answers. Pass the result to `count_failures`.

        The sampler gets one call for the plain answers of all tasks, one for all environments, and one for all agents.
        """
        requests = [replace(request, max_new_tokens=self.limits[request.task]) for request in requests]
        kinds: list[tuple[Collection[str], EpisodeSpecs | None]] = [(self.limits.keys() - self.environments, None)]
        kinds += [(specs, specs) for specs in by_kind(self.environments)]

        calls = []
        for tasks, environments in kinds:
            places = [place for place, request in enumerate(requests) if request.task in tasks]
            if places:
                chosen = [requests[place] for place in places]
                calls.append((places, sampler.start(chosen, self.options, environments)))
        return _merged(calls)

    def count_failures(self, samples: Samples) -> None:
        """Count the failed episodes, and raise a `RunError` if a task has too many."""
        for task, transcripts in _transcripts_by_task(samples).items():
            self.failures[task].count(transcripts)

    def has_too_many_failures(self, samples: Samples) -> bool:
        """Return whether these samples would stop the run."""
        by_task = _transcripts_by_task(samples)
        return any(self.failures[task].are_too_many(transcripts) for task, transcripts in by_task.items())
