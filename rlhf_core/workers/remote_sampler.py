"""The driver's side of the sampler: it cuts requests into the items that the engines take, and starts each sync."""

import math
import uuid
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Protocol

from ..cluster.peers import Peers
from ..cluster.worker_group import Pending, WorkerGroup
from ..config.cluster import SamplerRole
from ..environments.episode import EnvironmentSpec
from ..errors import InputError
from ..planner.memory.driver_memory import call_size
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory
from .partitioning import GroupPiece, balance, regroup
from .specs import SamplerSpec, SamplingJob
from .sync.link import Link, sending_rank

#: Answers to one prompt go to vLLM's engines in sets that may write this many times the prompt's tokens.
WRITTEN_PER_PROMPT = 4

#: What an engine takes from the queue at a time. A request has one seed for each of its answers.
Item = list[GroupPiece]


class RemotePolicy(Protocol):
    """The model that weights come from, with the sampler that its ranks have a way to."""

    ranks: WorkerGroup
    connected: Any


def sampler_engine(role: SamplerRole) -> str:
    installed = find_spec("vllm") is not None
    if role.needs_vllm and not installed:
        raise InputError(
            "roles.sampler needs vLLM for its engine, tensor_parallel or engine_args, but vLLM is not installed. "
            "Install this package's `vllm` extra."
        )
    return "builtin" if role.engine == "builtin" or not installed else "vllm"


def _pieces(index: int, request: SamplingRequest, size: int) -> list[GroupPiece]:
    """Cut a request into pieces of `size` answers, and one with the rest."""
    places = range(len(request.seeds))
    return [GroupPiece(index, tuple(places[start : start + size])) for start in places[::size]]


def _even_share(requests: Sequence[SamplingRequest], engines: int, batch_size: int) -> int:
    """The most answers in a piece: they fit in one batch, and leave some for every engine."""
    answers = sum(len(request.seeds) for request in requests)
    return min(batch_size, math.ceil(answers / engines))


def fixed_batches(requests: Sequence[SamplingRequest], engines: int, batch_size: int) -> list[Item]:
    """Make the built-in sampler's batches. Each gives the same answers on any engine, bit for bit."""
    size = _even_share(requests, engines, batch_size)
    pieces = [piece for index, request in enumerate(requests) for piece in _pieces(index, request, size)]
    at_once = engines * (batch_size // max(len(piece.answers) for piece in pieces))
    batches = []
    for start in range(0, len(pieces), at_once):
        part = pieces[start : start + at_once]
        for shard in balance([len(piece.answers) for piece in part], engines):
            if shard:
                batches.append([part[number] for number in shard])
    return batches


def small_items(requests: Sequence[SamplingRequest], engines: int, batch_size: int, new_tokens: int) -> list[Item]:
    """Make vLLM's items. Long answers to one prompt spread over the engines, and short ones share their prompt."""
    most = _even_share(requests, engines, batch_size)
    items = []
    for index, request in enumerate(requests):
        worth_the_prompt = math.ceil(WRITTEN_PER_PROMPT * len(request.prompt) / new_tokens)
        items += [[piece] for piece in _pieces(index, request, min(most, worth_the_prompt))]
    return items


def _request_of(piece: GroupPiece, requests: Sequence[SamplingRequest]) -> SamplingRequest:
    """The request for a piece's answers, without what only an environment reads."""
    request = requests[piece.index]
    return SamplingRequest(request.prompt, [request.seeds[place] for place in piece.answers])


class RemoteSampler:
    def __init__(self, ranks: WorkerGroup, spec: SamplerSpec) -> None:
        self.ranks = ranks
        self.role = spec.role
        self.layout = spec.role.layout()
        self.transport = spec.transport
        self.engine = sampler_engine(spec.role)

    def prompts_per_call(self, answers: int, new_tokens: int) -> int:
        """How many prompts a call should have, each with so many answers of up to this length."""
        role = self.role.model_copy(update={"workers": len(self.ranks)})
        return max(1, call_size(role, self.engine, new_tokens) // answers)

    def _items(self, requests: Sequence[SamplingRequest], sampling: SamplingOptions) -> list[Item]:
        if self.engine == "vllm":
            return small_items(requests, len(self.ranks), self.layout.batch_size, sampling.max_new_tokens)
        return fixed_batches(requests, len(self.ranks), self.layout.batch_size)

    def start(
        self, requests: Sequence[SamplingRequest], sampling: SamplingOptions, environment: EnvironmentSpec | None = None
    ) -> Pending[list[list[Trajectory]]]:
        """Start to answer the requests or, with an environment, to play episodes from them."""
        if environment:  # a prompt's episodes stay together, since they are given one task
            items = [_pieces(index, request, len(request.seeds)) for index, request in enumerate(requests)]
            job = SamplingJob(uuid.uuid4().hex, [[request] for request in requests])
        else:
            items = self._items(requests, sampling)
            job = SamplingJob(uuid.uuid4().hex, [[_request_of(piece, requests) for piece in item] for item in items])

        def by_request(results: list[dict[int, list[list[Trajectory]]]]) -> list[list[Trajectory]]:
            by_item = {number: samples for result in results for number, samples in result.items()}
            pieces = [piece for item in items for piece in item]
            return regroup(pieces, [samples for number in range(len(items)) for samples in by_item[number]])

        return self.ranks.call("sample", self.ranks.shared(job), sampling, environment).then(by_request)

    def generate(self, requests: Sequence[SamplingRequest], sampling: SamplingOptions) -> list[list[Trajectory]]:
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
        if self.ranks.pool != source.ranks.pool:  # whoever has its devices makes room before it wakes
            self.ranks.take_turn()
        self.ranks.finish()
        if source.connected is not self:
            source.ranks.call("connect", self._link_from(source)).result()
            source.connected = self
        source.ranks.call("send_weights").result()
