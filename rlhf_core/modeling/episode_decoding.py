"""The built-in sampler's decoding for episodes, whose turns join and leave at any time.

Which turns are written together depends on timing, and rounding depends on the shape of a product. So every pass has
the same number of rows, an episode always has the same row, and each attends by itself. Its tokens and log-probs are
then the same bit for bit, whatever else is in the batch.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..runtime.heartbeat import beat
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory, TurnRequest
from .attention import Attention
from .generation import PREFILL_TOKENS_CPU, PlainDecoder, next_tokens
from .networks import Policy

#: The rows of a pass.
ROWS = 16
#: An episode's cache grows by this many tokens at a time.
BLOCK = 128


@dataclass
class _History:
    """One episode's keys and values, as [1, heads, tokens, dim] for each layer."""

    layers: dict[int, list[Tensor]] = field(default_factory=dict)
    length: int = 0
    #: The first prompt and the output at its end, which the other episodes of its group start from.
    opening: tuple[list[int], Tensor] | None = None

    def _stored(self, layer: int, new: Sequence[Tensor], end: int) -> list[Tensor]:
        old = self.layers.get(layer)
        if old is None or old[0].shape[2] < end:
            self.layers[layer] = [x.new_zeros(1, x.shape[1], end + -end % BLOCK, x.shape[3]) for x in new]
            for grown, before in zip(self.layers[layer], old or (), strict=False):
                grown[:, :, : self.length] = before[:, :, : self.length]
        for cache, x in zip(self.layers[layer], new, strict=True):
            cache[:, :, self.length : end] = x
        return self.layers[layer]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        end = self.length + q.shape[2]
        start = max(0, self.length + 1 - window) if window else 0
        keys, values = (cache[:, :, start:end] for cache in self._stored(layer, (k, v), end))
        if q.shape[2] == 1:  # the query heads that share a key head act as that head's queries
            out = scaled_dot_product_attention(q.reshape(1, k.shape[1], -1, q.shape[3]), keys, values, scale=scale)
            return out.reshape(1, 1, q.shape[1], -1)
        back = torch.arange(self.length, end, device=q.device)[:, None] - torch.arange(start, end, device=q.device)
        visible = (back >= 0) & (back < (window or end))
        return scaled_dot_product_attention(q, keys, values, visible, scale=scale, enable_gqa=True).transpose(1, 2)

    def at_opening(self) -> "_History":
        """Copy the history as it was after the first prompt."""
        assert self.opening
        length = len(self.opening[0])
        layers = {n: [x[:, :, : length + -length % BLOCK].clone() for x in pair] for n, pair in self.layers.items()}
        return _History(layers, length, self.opening)


@dataclass
class _Rows:
    """Attention for one new token of each row. A row with no history is padding."""

    histories: Sequence[_History | None]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        out = q.new_zeros(len(q), 1, q.shape[1], v.shape[3])
        for row, history in enumerate(self.histories):
            if history:
                own = slice(row, row + 1)
                out[own] = history.attend(layer, q[own], k[own], v[own], scale, window)
        return out


class _CachingReader:
    """Runs the model on an episode's new tokens only."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device = policy, device
        self.histories: dict[int, _History] = {}
        # The shapes of an expert's products depend on the other rows.
        self.rows = 1 if policy.has_experts else ROWS

    def _forward(self, ids: list[list[int]], positions: list[list[int]], attention: Attention) -> Tensor:
        inputs = [torch.tensor(values, device=self.device) for values in (ids, positions)]
        output = self.policy.backbone(
            input_ids=inputs[0], position_ids=inputs[1], use_cache=False, rlhf_attention=attention
        )
        return output.last_hidden_state[:, -1].clone()

    def read(self, turn: TurnRequest) -> Tensor:
        if turn.episode not in self.histories:
            for other in self.histories.values():
                if other.opening and other.opening[0] == turn.tokens:
                    self.histories[turn.episode] = other.at_opening()
                    return other.opening[1]
        history = self.histories.setdefault(turn.episode, _History())
        while part := turn.tokens[history.length : history.length + PREFILL_TOKENS_CPU]:
            beat("reading prompts")
            hidden = self._forward([part], [list(range(history.length, history.length + len(part)))], history)[0]
            history.length += len(part)
        history.opening = history.opening or (turn.tokens, hidden)
        return hidden

    def step(self, episodes: Sequence[int | None], tokens: list[int]) -> Tensor:
        histories = [None if episode is None else self.histories[episode] for episode in episodes]
        positions = [[history.length if history else 0] for history in histories]
        hidden = self._forward([[token] for token in tokens], positions, _Rows(histories))
        for history in filter(None, histories):
            history.length += 1
        return hidden

    def forget(self, episode: int) -> None:
        self.histories.pop(episode, None)


class _PlainReader:
    """For a model that cannot be packed. Its own cache serves within a turn, and each turn reads the episode anew."""

    rows = 1

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy, self.device = policy, device
        self.decoders: dict[int | None, PlainDecoder] = {}

    def read(self, turn: TurnRequest) -> Tensor:
        self.decoders[turn.episode] = PlainDecoder(self.policy, SamplingRequest(turn.tokens, [turn.seed]), self.device)
        return self.decoders[turn.episode].prefill()[0]

    def step(self, episodes: Sequence[int | None], tokens: list[int]) -> Tensor:
        return self.decoders[episodes[0]].step(torch.tensor(tokens, device=self.device))

    def forget(self, episode: int) -> None:
        self.decoders.pop(episode, None)


@dataclass
class _Writing:
    turn: TurnRequest
    #: The last layer's output, from which the next token is drawn.
    hidden: Tensor
    chance: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def written(self) -> Trajectory:
        return Trajectory.of(self.tokens, self.log_probs)


class BuiltinTurns:
    """The built-in sampler's `TurnWriter`."""

    def __init__(self, policy: Policy, sampling: SamplingOptions, device: torch.device) -> None:
        self.policy, self.sampling, self.device = policy, sampling, device
        self.reader = (_CachingReader if policy.packed else _PlainReader)(policy, device)
        self._writing: dict[int, _Writing] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._writing)

    @torch.no_grad()
    def add(self, turn: TurnRequest) -> None:
        self._writing[turn.episode] = _Writing(turn, self.reader.read(turn), np.random.default_rng(turn.seed))

    def _passes(self) -> list[tuple[_Writing | None, ...]]:
        by_row = defaultdict(list)
        for episode, writing in self._writing.items():
            by_row[episode % self.reader.rows].append(writing)
        return list(itertools.zip_longest(*(by_row[row] for row in range(self.reader.rows))))

    def _draw(self, rows: Sequence[_Writing | None]) -> list[int]:
        padding = torch.zeros_like(next(filter(None, rows)).hidden)
        hidden = torch.stack([row.hidden if row else padding for row in rows])
        uniforms = hidden.new_tensor([row.chance.random() if row else 0 for row in rows], dtype=torch.float64)
        tokens, log_probs = (x.tolist() for x in next_tokens(self.policy, hidden, self.sampling.temperature, uniforms))
        for row, token, log_prob in zip(rows, tokens, log_probs, strict=True):
            if row:
                row.tokens.append(token)
                row.log_probs.append(log_prob)
        return tokens

    def _has_ended(self, row: _Writing) -> bool:
        return row.tokens[-1] in self.sampling.stop_ids or len(row.tokens) == row.turn.limit

    @torch.no_grad()
    def step(self) -> dict[int, Trajectory]:
        for rows in self._passes():
            beat("sampling")
            tokens = self._draw(rows)
            going = [row.turn.episode if row and not self._has_ended(row) else None for row in rows]
            if any(episode is not None for episode in going):
                for episode, hidden in zip(going, self.reader.step(going, tokens), strict=True):
                    if episode is not None:
                        self._writing[episode].hidden = hidden
        ended = [episode for episode, row in self._writing.items() if self._has_ended(row)]
        return {episode: self._writing.pop(episode).written() for episode in ended}

    def forget(self, episode: int) -> None:
        self.reader.forget(episode)
