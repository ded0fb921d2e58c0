"""What a benchmark asks of our workers, in tokens: the log-probs of given texts, and new texts up to a stop string."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..datasets.render.renderer import Renderer
from ..errors import RunError
from ..runtime.events import Reporter
from ..trajectories import Group, SamplingOptions, SamplingRequest
from ..workers.remote import RemoteModel
from ..workers.remote_sampler import RemoteSampler

T = TypeVar("T")

#: The samplers know no stop strings. So a text is written in parts, the first of this many tokens and each later one
#: as long as all before it, and the driver looks for a stop string after each.
FIRST_PART_TOKENS = 64


@dataclass(frozen=True)
class Decoding:
    """How a benchmark wants its texts to be written."""

    max_new_tokens: int
    stop_strings: tuple[str, ...]
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int | None = None


class Responses:
    """One model's responses to one benchmark. Those that an earlier attempt saved are given again, and not computed.

    The harness asks for the same things in the same order each time, so a response is known by its place.
    """

    def __init__(self, saved: Sequence[Any], save: Callable[[list[Any]], None], report: Reporter, title: str) -> None:
        self.report = report
        self.title = title
        self._all = list(saved)
        self._save = save
        self._given = 0

    def collect(
        self, requests: Sequence[T], batch_size: int, respond: Callable[[Sequence[T], int], list[Any]]
    ) -> list[Any]:
        """Return a response to each request. `respond` is called with a batch, and the place of its first request."""
        start = self._given
        self._given += len(requests)
        done = min(len(self._all) - start, len(requests))

        self.report.phase(self.title, len(requests), "requests", done)
        for first in range(done, len(requests), batch_size):
            batch = requests[first : first + batch_size]
            self._all = self._all + respond(batch, start + first)
            self.report.advance(len(batch))
            self._save(self._all)
        return self._all[start : self._given]


@dataclass(frozen=True)
class BenchmarkWorkers:
    """A sampler and a model's ranks that hold the same weights, with that model's tokenizer and folder."""

    sampler: RemoteSampler
    model: RemoteModel
    renderer: Renderer
    folder: Path

    def log_likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Return each continuation's log-prob after its context, and whether greedy decoding would write it.

        A context that several continuations share is computed once.
        """
        places_by_context = defaultdict(list)
        for place, (context, continuation) in enumerate(pairs):
            if continuation:
                places_by_context[tuple(context)].append(place)

        groups = []
        for shared, places in places_by_context.items():
            groups.append(Group(list(shared), [pairs[place][1] for place in places]))

        results = [(0.0, True)] * len(pairs)
        if not groups:
            return results
        outputs_by_group = self.model.infer(groups, temperature=0).result()
        for places, outputs in zip(places_by_context.values(), outputs_by_group, strict=True):
            for place, output in zip(places, outputs, strict=True):
                log_probs, are_likeliest = output.tokens.T
                if not np.isfinite(log_probs).all():
                    raise RunError(f"The log-probs of {self.folder} are NaN or infinite. Raise `precision`.")
                results[place] = (float(log_probs.sum(dtype=np.float64)), bool(are_likeliest.all()))
        return results

    def write(self, contexts: Sequence[list[int]], seeds: Sequence[Sequence[int]], decoding: Decoding) -> list[str]:
        """Continue each context until a stop token, a stop string or the limit. The text ends before the stop."""
        stop_ids = self._stop_ids(decoding.stop_strings)
        written: list[list[int]] = [[] for _ in contexts]
        unfinished = list(range(len(contexts)))

        length = 0
        while unfinished and length < decoding.max_new_tokens:
            part = decoding.max_new_tokens - length
            if decoding.stop_strings:
                part = min(part, max(FIRST_PART_TOKENS, length))

            requests = []
            for place in unfinished:
                seed = np.random.SeedSequence([*seeds[place], length]).generate_state(1).tolist()
                requests.append(SamplingRequest(contexts[place] + written[place], seed))
            options = SamplingOptions(part, decoding.temperature, stop_ids, top_p=decoding.top_p, top_k=decoding.top_k)
            for place, (sample,) in zip(unfinished, self.sampler.generate(requests, options), strict=True):
                written[place] += sample.tokens.tolist()

            length += part
            unfinished = [place for place in unfinished if not self._has_stopped(written[place], stop_ids, decoding)]
        return [self._text_before_stop(tokens, decoding) for tokens in written]

    @functools.cached_property
    def _control_tokens(self) -> dict[str, int]:
        added = self.renderer.tokenizer.added_tokens_decoder
        return {token.content: number for number, token in added.items() if token.special}

    def _stop_ids(self, stop_strings: Sequence[str]) -> list[int]:
        """List the tokens that end a text. A stop string may spell a control token, which no decoded text shows."""
        named = [self._control_tokens.get(text) for text in stop_strings]
        candidates = [*self.renderer.stop_ids, self.renderer.tokenizer.eos_token_id, *named]
        return sorted({token for token in candidates if token is not None})

    def _decode(self, tokens: list[int]) -> str:
        return self.renderer.tokenizer.decode(tokens, skip_special_tokens=True)

    def _has_stopped(self, tokens: list[int], stop_ids: list[int], decoding: Decoding) -> bool:
        if tokens[-1] in stop_ids:
            return True
        text = self._decode(tokens)
        return any(stop in text for stop in decoding.stop_strings)

    def _text_before_stop(self, tokens: list[int], decoding: Decoding) -> str:
        text = self._decode(tokens)
        ends = [text.index(stop) for stop in decoding.stop_strings if stop in text]
        return text[: min(ends, default=len(text))]
