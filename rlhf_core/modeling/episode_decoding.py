"""The built-in sampler's decoding loop for episodes, whose turns join and leave the batch at any time.

Which turns are written together depends on timing, and rounding depends on the shape of a product. So every pass has
the same number of rows, an episode always has the same row, and each attends by itself. Its tokens and log-probs are
then the same bit for bit, whatever else is in the batch.

That is why there are two loops. The one in `generation.py` has a batch that is fixed in advance, so it can shrink the
batch and attend for all rows in one call. It is the faster, but could not repeat an episode exactly.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..models.building import position_limit
from ..runtime.heartbeat import beat
from ..trajectories import SamplingOptions, SamplingRequest, Trajectory, TurnRequest
from .attention import Attention
from .generation import PREFILL_TOKENS_CPU, PlainDecoder, next_tokens
from .networks import Policy

#: The rows of a pass.
ROWS = 16
#: An episode's cache grows by this many tokens at a time.
BLOCK = 128


def _capacity(tokens: int) -> int:
    """Round a number of tokens up to whole blocks."""
    return math.ceil(tokens / BLOCK) * BLOCK


@dataclass(frozen=True)
class _FirstPrompt:
    """An episode's first prompt, and the hidden state at its end. The other episodes of its group start from them."""

    tokens: list[int]
    hidden: Tensor


@dataclass
class _EpisodeCache:
    """One episode's KV cache."""

    #: For each layer, its keys and its values, as [1, heads, capacity, dim].
    layers: dict[int, list[Tensor]] = field(default_factory=dict)
    #: The tokens that it holds. The caller raises this after each forward pass.
    length: int = 0
    first_prompt: _FirstPrompt | None = None

    def _grow(self, layer: int, k: Tensor, v: Tensor, tokens: int) -> None:
        """Give a layer room for this many tokens, and keep what it holds."""
        grown = [new.new_zeros(1, new.shape[1], _capacity(tokens), new.shape[3]) for new in (k, v)]
        if layer in self.layers:
            for target, old in zip(grown, self.layers[layer], strict=True):
                target[:, :, : self.length] = old[:, :, : self.length]
        self.layers[layer] = grown

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Store the new tokens' keys and values, and compute their attention over the episode so far."""
        end = self.length + q.shape[2]
        if layer not in self.layers or self.layers[layer][0].shape[2] < end:
            self._grow(layer, k, v, end)
        keys, values = self.layers[layer]
        keys[:, :, self.length : end] = k
        values[:, :, self.length : end] = v

        start = 0
        if window:
            start = max(0, self.length + 1 - window)
        keys = keys[:, :, start:end]
        values = values[:, :, start:end]

        if q.shape[2] == 1:  # the query heads that share a key head act as that head's queries
            grouped_q = q.reshape(1, k.shape[1], -1, q.shape[3])
            out = scaled_dot_product_attention(grouped_q, keys, values, scale=scale)
            return out.reshape(1, 1, q.shape[1], -1)

        query_positions = torch.arange(self.length, end, device=q.device)
        key_positions = torch.arange(start, end, device=q.device)
        distance = query_positions[:, None] - key_positions
        visible = (distance >= 0) & (distance < (window or end))
        return scaled_dot_product_attention(q, keys, values, visible, scale=scale, enable_gqa=True).transpose(1, 2)

    def copy_of_start(self, length: int) -> "_EpisodeCache":
        """Copy the cache as it was when it held this many tokens."""
        layers = {}
        for layer, keys_and_values in self.layers.items():
            layers[layer] = [stored[:, :, : _capacity(length)].clone() for stored in keys_and_values]
        return _EpisodeCache(layers, length, self.first_prompt)


@dataclass
class _RowByRowAttention:
    """Attention for one new token of each row, in the row's own cache. A row with no cache is padding."""

    caches: Sequence[_EpisodeCache | None]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute a layer's attention, as `Attention.attend` describes."""
        out = q.new_zeros(len(q), 1, q.shape[1], v.shape[3])
        for index, cache in enumerate(self.caches):
            if cache:
                row = slice(index, index + 1)
                out[row] = cache.attend(layer, q[row], k[row], v[row], scale, window)
        return out


class _CachedEpisodes:
    """Runs the model on an episode's new tokens only, with a cache that lasts from turn to turn."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy = policy
        self.device = device
        self.caches: dict[int, _EpisodeCache] = {}
        # The shapes of an expert's products depend on the other rows.
        self.rows = 1 if policy.has_experts else ROWS

    def _forward(self, ids: list[list[int]], positions: list[list[int]], attention: Attention) -> Tensor:
        """Return the hidden state at the end of each row."""
        output = self.policy.backbone(
            input_ids=torch.tensor(ids, device=self.device),
            position_ids=torch.tensor(positions, device=self.device),
            use_cache=False,
            rlhf_attention=attention,
        )
        return output.last_hidden_state[:, -1].clone()

    def prefill(self, turn: TurnRequest) -> Tensor:
        """Read the turn's tokens that are not cached yet, and return the hidden state at their end."""
        if turn.shares:
            other_episode, length = turn.shares
            self.caches[turn.episode] = self.caches[other_episode].copy_of_start(length)
        if turn.episode not in self.caches:
            for other in self.caches.values():
                if other.first_prompt and other.first_prompt.tokens == turn.tokens:
                    self.caches[turn.episode] = other.copy_of_start(len(turn.tokens))
                    return other.first_prompt.hidden
            self.caches[turn.episode] = _EpisodeCache()

        cache = self.caches[turn.episode]
        while cache.length < len(turn.tokens):
            beat("reading prompts")
            ids = turn.tokens[cache.length : cache.length + PREFILL_TOKENS_CPU]
            positions = list(range(cache.length, cache.length + len(ids)))
            hidden = self._forward([ids], [positions], cache)[0]
            cache.length += len(ids)

        if cache.first_prompt is None:
            cache.first_prompt = _FirstPrompt(turn.tokens, hidden)
        return hidden

    def step(self, episodes: Sequence[int | None], tokens: list[int]) -> Tensor:
        """Add one token to the episode of each row, and return the rows' new hidden states. None is a padding row."""
        caches: list[_EpisodeCache | None] = []
        positions = []
        for episode in episodes:
            if episode is None:
                caches.append(None)
                positions.append([0])
            else:
                caches.append(self.caches[episode])
                positions.append([self.caches[episode].length])

        hidden = self._forward([[token] for token in tokens], positions, _RowByRowAttention(caches))
        for cache in caches:
            if cache:
                cache.length += 1
        return hidden

    def forget(self, episode: int) -> None:
        """Free an episode's cache."""
        self.caches.pop(episode, None)


class _PlainEpisodes:
    """Runs a model that cannot be packed. Its own cache serves within a turn, and each turn reads the episode anew."""

    rows = 1

    def __init__(self, policy: Policy, device: torch.device) -> None:
        self.policy = policy
        self.device = device
        self.decoders: dict[int | None, PlainDecoder] = {}

    def prefill(self, turn: TurnRequest) -> Tensor:
        """Read all of the turn's tokens, and return the hidden state at their end."""
        decoder = PlainDecoder(self.policy, SamplingRequest(turn.tokens, [turn.seed]), self.device)
        self.decoders[turn.episode] = decoder
        return decoder.prefill()[0]

    def step(self, episodes: Sequence[int | None], tokens: list[int]) -> Tensor:
        """Add a token to the episode of the single row, and return its new hidden state."""
        return self.decoders[episodes[0]].step(torch.tensor(tokens, device=self.device))

    def forget(self, episode: int) -> None:
        """Free an episode's cache."""
        self.decoders.pop(episode, None)


@dataclass
class _OpenTurn:
    """A turn that is being written."""

    request: TurnRequest
    #: The last layer's output, from which the next token is drawn.
    hidden: Tensor
    random: np.random.Generator
    sampling: SamplingOptions
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class BuiltinTurns:
    """Writes the turns of many episodes side by side. It is the built-in sampler's `TurnWriter`."""

    def __init__(self, policy: Policy, sampling: SamplingOptions, device: torch.device) -> None:
        self.policy = policy
        self.sampling = sampling
        self.positions = position_limit(policy.model.config)
        self._open_turns: dict[int, _OpenTurn] = {}

        self._episodes: _CachedEpisodes | _PlainEpisodes
        if policy.packed:
            self._episodes = _CachedEpisodes(policy, device)
        else:
            self._episodes = _PlainEpisodes(policy, device)

    @property
    def is_busy(self) -> bool:
        """Whether any turn is still being written."""
        return bool(self._open_turns)

    @torch.no_grad()
    def add(self, turn: TurnRequest) -> None:
        """Read a turn's prompt, so that the next `step` starts to write it."""
        hidden = self._episodes.prefill(turn)
        random = np.random.default_rng(turn.seed)
        self._open_turns[turn.episode] = _OpenTurn(turn, hidden, random, turn.sampling or self.sampling)

    def _passes(self) -> list[tuple[_OpenTurn | None, ...]]:
        """Arrange the open turns into forward passes, each turn in its episode's fixed row. None is a padding row."""
        row_count = self._episodes.rows
        turns_by_row: list[list[_OpenTurn]] = [[] for _ in range(row_count)]
        for episode, turn in self._open_turns.items():
            turns_by_row[episode % row_count].append(turn)
        return list(itertools.zip_longest(*turns_by_row))

    def _draw_tokens(self, rows: Sequence[_OpenTurn | None]) -> list[int]:
        """Add a token to each turn of a pass. Returns a token for every row, padding included."""
        some_turn = next(turn for turn in rows if turn)
        states = [torch.zeros_like(some_turn.hidden)] * len(rows)
        uniforms = [0.0] * len(rows)
        for row, turn in enumerate(rows):
            if turn:
                states[row] = turn.hidden
                uniforms[row] = turn.random.random()

        hidden = torch.stack(states)
        uniform = hidden.new_tensor(uniforms, dtype=torch.float64)

        # Turns with their own temperatures share the model's pass, and are drawn for one kind after another.
        kinds: list[SamplingOptions] = []
        for turn in rows:
            if turn and turn.sampling not in kinds:
                kinds.append(turn.sampling)

        tokens = [0] * len(rows)
        for sampling in kinds:
            picked, log_probs = next_tokens(self.policy, hidden, sampling, uniform)
            for row, (token, log_prob) in enumerate(zip(picked.tolist(), log_probs.tolist(), strict=True)):
                turn = rows[row]
                if turn and turn.sampling == sampling:
                    tokens[row] = token
                    turn.tokens.append(token)
                    turn.log_probs.append(log_prob)
        return tokens

    def _has_ended(self, turn: _OpenTurn) -> bool:
        return turn.tokens[-1] in self.sampling.stop_ids or len(turn.tokens) == turn.request.limit

    def _advance(self, rows: Sequence[_OpenTurn | None], tokens: list[int]) -> None:
        """Run the model on the new tokens of the turns that go on."""
        episodes: list[int | None] = [None] * len(rows)
        for row, turn in enumerate(rows):
            if turn and not self._has_ended(turn):
                episodes[row] = turn.request.episode
        if all(episode is None for episode in episodes):
            return

        for episode, hidden in zip(episodes, self._episodes.step(episodes, tokens), strict=True):
            if episode is not None:
                self._open_turns[episode].hidden = hidden

    @torch.no_grad()
    def step(self) -> dict[int, Trajectory]:
        """Write one token of each open turn. Returns the turns that have ended, by episode."""
        for rows in self._passes():
            beat("sampling")
            tokens = self._draw_tokens(rows)
            self._advance(rows, tokens)

        ended = {}
        for episode, turn in list(self._open_turns.items()):
            if self._has_ended(turn):
                ended[episode] = self.stop(episode)
        return ended

    def written(self, episode: int) -> Sequence[int]:
        """Return the tokens that an unfinished turn has so far."""
        return self._open_turns[episode].tokens

    def stop(self, episode: int) -> Trajectory:
        """End a turn, and return it."""
        turn = self._open_turns.pop(episode)
        return Trajectory.of(turn.tokens, turn.log_probs)

    def forget(self, episode: int) -> None:
        """Free what was kept for the episode's next turn."""
        self._episodes.forget(episode)
