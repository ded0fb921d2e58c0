"""The driver's side of the sampler: it cuts requests into the items that the engines take, and starts each sync."""

import itertools
import math
import uuid
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, Protocol

from ..agents.players import EpisodeSpecs
from ..cluster.peers import Peers
from ..cluster.worker_group import Pending, WorkerGroup
from ..config.cluster import SamplerRole
from ..errors import InputError
from ..planner.memory.driver_memory import call_size
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory
from .partitioning import GroupPiece, balance, regroup
from .specs import AnswersByItem, SamplerSpec, SamplingJob
from .sync.link import Link, sending_rank

#: Each vLLM engine that gets some of a prompt's answers has to read the prompt. So it gets enough of them that they
#: may have this many times the prompt's tokens.
WRITTEN_PER_PROMPT = 4

#: What an engine takes from the queue at a time. A request has one seed for each of its answers.
Item = list[GroupPiece]


class RemotePolicy(Protocol):
    """What a sync needs of the `RemoteModel` that the weights come from."""

    ranks: WorkerGroup
    #: The sampler that its ranks are connected to, if any.
    connected: Any


def sampler_engine(role: SamplerRole) -> str:
    """Return the engine that the sampler will use: `vllm` if it is installed and not ruled out, or else `builtin`."""
    installed = find_spec("vllm") is not None
    if role.needs_vllm and not installed:
        raise InputError(
            "roles.sampler needs vLLM for its engine, tensor_parallel or engine_args, but vLLM is not installed. "
            "Install this package's `vllm` extra."
        )
    if role.engine == "builtin" or not installed:
        return "builtin"
    return "vllm"


def _cut_request(index: int, request: SamplingRequest, size: int) -> list[GroupPiece]:
    """Cut a request into pieces of `size` answers, and one with the rest."""
    answers = range(len(request.seeds))
    starts = range(0, len(answers), size)
    return [GroupPiece(index, tuple(answers[start : start + size])) for start in starts]


def _most_answers_in_piece(requests: Sequence[SamplingRequest], engines: int, batch_size: int) -> int:
    """Return the most answers that a piece may have: they fit in one batch, and leave some for every engine."""
    answers = sum(len(request.seeds) for request in requests)
    return min(batch_size, math.ceil(answers / engines))


def fixed_batches(requests: Sequence[SamplingRequest], engines: int, batch_size: int) -> list[Item]:
    """Make the built-in sampler's items, each of which is one batch. A batch gives the same answers on any engine."""
    size = _most_answers_in_piece(requests, engines, batch_size)
    pieces = []
    for index, request in enumerate(requests):
        pieces += _cut_request(index, request, size)

    pieces_per_batch = batch_size // max(len(piece.answers) for piece in pieces)
    # A round is one batch for each engine.
    pieces_per_round = engines * pieces_per_batch

    batches = []
    for start in range(0, len(pieces), pieces_per_round):
        round_pieces = pieces[start : start + pieces_per_round]
        for shard in balance([len(piece.answers) for piece in round_pieces], engines):
            if shard:
                batches.append([round_pieces[index] for index in shard])
    return batches


def small_items(requests: Sequence[SamplingRequest], engines: int, batch_size: int, new_tokens: int) -> list[Item]:
    """Make vLLM's items. Long answers to one prompt spread over the engines, and short ones share their prompt."""
    most_answers = _most_answers_in_piece(requests, engines, batch_size)
    items = []
    for index, request in enumerate(requests):
        limit = request.max_new_tokens or new_tokens
        answers_worth_the_prompt = math.ceil(WRITTEN_PER_PROMPT * len(request.prompt) / limit)
        for piece in _cut_request(index, request, min(most_answers, answers_worth_the_prompt)):
            items.append([piece])
    return items


def _request_of(piece: GroupPiece, requests: Sequence[SamplingRequest]) -> SamplingRequest:
    """Make the request for a piece's answers, without the fields that only an environment reads."""
    request = requests[piece.index]
    seeds = [request.seeds[answer] for answer in piece.answers]
    return SamplingRequest(request.prompt, seeds, max_new_tokens=request.max_new_tokens)


def _by_request(items: list[Item], answers_by_engine: list[AnswersByItem]) -> list[list[Trajectory]]:
    """Put the engines' answers back in the order of the requests and of their seeds."""
    by_item: AnswersByItem = {}
    for answers in answers_by_engine:
        by_item.update(answers)

    by_piece = []
    for number in range(len(items)):
        by_piece += by_item[number]
    return regroup(list(itertools.chain.from_iterable(items)), by_piece)


class RemoteSampler:
    """A sampler whose ranks each run one engine: a `BuiltinSampler` or a `VllmSampler`."""

    def __init__(self, ranks: WorkerGroup, spec: SamplerSpec) -> None:
        self.ranks = ranks
        self.role = spec.role
        self.layout = spec.role.layout()
        self.transport = spec.transport
        self.engine = sampler_engine(spec.role)

    def prompts_per_call(self, answers: int, new_tokens: int) -> int:
        """Return how many prompts a call should have, if each has so many answers of up to this length."""
        role = self.role.model_copy(update={"workers": len(self.ranks)})
        return max(1, call_size(role, self.engine, new_tokens) // answers)

    def _items(self, requests: Sequence[SamplingRequest], sampling: SamplingOptions) -> list[Item]:
        if self.engine == "vllm":
            return small_items(requests, len(self.ranks), self.layout.batch_size, sampling.max_new_tokens)
        return fixed_batches(requests, len(self.ranks), self.layout.batch_size)

    def start(
        self,
        requests: Sequence[SamplingRequest],
        sampling: SamplingOptions,
        environments: EpisodeSpecs | None = None,
    ) -> Pending[list[list[Trajectory]]]:
        """Start to answer the requests or, with their tasks' environments, to play episodes from them."""
        if environments:  # a prompt's episodes stay together, since they are given one problem
            items = [_cut_request(index, request, len(request.seeds)) for index, request in enumerate(requests)]
            requests_by_item = [[request] for request in requests]
        else:
            items = self._items(requests, sampling)
            requests_by_item = []
            for item in items:
                requests_by_item.append([_request_of(piece, requests) for piece in item])

        job = SamplingJob(uuid.uuid4().hex, requests_by_item)
        call = self.ranks.call("sample", self.ranks.shared(job), sampling, environments)
        return call.then(partial(_by_request, items))

    def generate(self, requests: Sequence[SamplingRequest], sampling: SamplingOptions) -> list[list[Trajectory]]:
        """Answer the requests, and wait for the answers."""
        return self.start(requests, sampling).result()

    def _link_from(self, source: RemotePolicy) -> Link:
        sender = sending_rank(self.transport, len(source.ranks))
        return Link(
            engines=Peers(self.ranks.actors),
            transport=self.transport,
            sender=sender,
            address=source.ranks.slots[sender].address,
            engine_size=self.layout.tensor_parallel,
            bucket_bytes=self.role.sync_bucket_mib * 2**20,
            file_names=self.engine == "vllm",
        )

    def load_weights(self, source: RemotePolicy) -> None:
        """Have the policy's ranks send their weights to the engines. None of them passes through the driver."""
        if self.ranks.pool != source.ranks.pool:  # the role that has the sampler's devices makes room before it wakes
            self.ranks.take_turn()
        self.ranks.finish()

        if source.connected is not self:
            source.ranks.call("connect", self._link_from(source)).result()
            source.connected = self
        source.ranks.call("send_weights").result()
