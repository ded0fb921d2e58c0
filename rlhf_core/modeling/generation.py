"""The built-in sampler's decoding loop: one prefill per prompt, a KV cache, and finished rows dropped."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..runtime.heartbeat import beat
from ..trajectories import Group, SamplingOptions, SamplingRequest, Trajectory
from .attention import PackedAttention
from .kv_cache import KvCache
from .networks import Policy
from .packing import pack, split_by_budget

#: Prompt tokens in one forward pass. On a CPU, few enough for the activations to stay in its cache.
PREFILL_TOKENS_CPU = 1024
PREFILL_TOKENS_DEVICE = 4096
#: Finished rows leave the cache once they are this share of it. Each removal copies the rest.
DROP_SHARE = 1 / 8


@dataclass
class _Prefill:
    """Packed attention that also copies each prompt's keys and values to the rows of all its samples."""

    packed: PackedAttention
    cache: KvCache
    places: tuple[Tensor, ...]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.cache.store_prompts(layer, k, v, *self.places)
        return self.packed.attend(layer, q, k, v, scale, window)


class _PackedDecoder:
    def __init__(
        self, policy: Policy, requests: Sequence[SamplingRequest], new_tokens: int, device: torch.device
    ) -> None:
        self.policy, self.requests, self.device = policy, requests, device
        lengths = [len(request.prompt) for request in requests for _ in request.seeds]
        self.cache = KvCache(torch.tensor(lengths, device=device), new_tokens)

    def prefill(self) -> Tensor:
        groups = [Group(request.prompt, []) for request in self.requests]
        hidden, row = [], 0
        for run in split_by_budget(groups, PREFILL_TOKENS_CPU if self.device.type == "cpu" else PREFILL_TOKENS_DEVICE):
            beat("reading prompts")
            batch = pack([groups[index] for index in run], self.device)
            places, last = [], []
            for index, sources in zip(run, batch.distinct.cpu().split([groups[i].tokens for i in run]), strict=True):
                slots = torch.arange(self.cache.end - len(sources), self.cache.end)
                for _ in self.requests[index].seeds:
                    places.append(torch.stack([torch.full_like(slots, row), slots, sources]))
                    last.append(int(sources[-1]))
                    row += 1
            indices = torch.cat(places, 1).to(self.device).unbind()
            attention = _Prefill(batch.inputs["rlhf_attention"], self.cache, indices)
            batch = replace(batch, inputs={**batch.inputs, "rlhf_attention": attention})
            hidden.append(self.policy.hidden(batch)[0][last])
        return torch.cat(hidden)

    def keep(self, rows: Tensor) -> None:
        self.cache.keep(rows)

    def step(self, tokens: Tensor) -> Tensor:
        positions = self.cache.open_slot()
        return self.policy.backbone(
            input_ids=tokens[:, None], position_ids=positions, use_cache=False, rlhf_attention=self.cache
        ).last_hidden_state[:, 0]


class PlainDecoder:
    """Decodes one prompt's samples with the model's own cache. The rows have one length, so nothing is padded."""

    def __init__(self, policy: Policy, request: SamplingRequest, device: torch.device) -> None:
        self.model = policy.backbone
        self.ids = torch.tensor([request.prompt] * len(request.seeds), device=device)
        self.rows = torch.arange(len(request.seeds), device=device)
        self.cache: dict[str, object] = {}

    def prefill(self) -> Tensor:
        output = self.model(input_ids=self.ids[:, -1:] if self.cache else self.ids, use_cache=True, **self.cache)
        # The name depends on the architecture and on the release of `transformers`.
        names = [name for name in ("cache", "past_key_values", "cache_params") if output.get(name) is not None]
        self.cache = {name: output[name] for name in names[:1]}
        return output.last_hidden_state[self.rows, -1]

    def keep(self, rows: Tensor) -> None:
        self.rows = self.rows[rows]

    def step(self, tokens: Tensor) -> Tensor:
        column = self.ids[:, -1:].clone()
        column[self.rows, 0] = tokens
        self.ids = torch.cat([self.ids, column], dim=1)
        return self.prefill()


def draw(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Invert each row's cumulative distribution at its own random number. Returns tokens and their log-probs.

    The search goes first over sums of 256 tokens and then within one such run, which is quicker than one long
    cumulative sum and keeps the small probabilities that rounding would lose in it.
    """
    probs = torch.nn.functional.pad(logits.softmax(-1), (0, -logits.shape[1] % 256)).unflatten(1, (-1, 256))
    rows = torch.arange(len(probs), device=probs.device)
    sums = probs.sum(-1).double()
    ends = sums.cumsum(-1)
    point = uniform * ends[:, -1]
    run = (ends <= point[:, None]).sum(-1)
    within = probs[rows, run].double().cumsum(-1)
    share = (1 - (ends[rows, run] - point) / sums[rows, run]).clamp(0, 1 - 1e-12)
    offset = (within <= share[:, None] * within[:, -1:]).sum(-1)
    return run * 256 + offset, probs[rows, run, offset].log()


def next_tokens(policy: Policy, hidden: Tensor, temperature: float, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Pick a token for each row of the last layer's output. Returns them and their log-probs."""
    logits = policy.head.logits(hidden, temperature or 1.0)
    if not hidden.isfinite().all():
        raise FloatingPointError("the policy's outputs are NaN or infinite")
    if temperature:
        return draw(logits, uniform)
    log_probs, picked = logits.log_softmax(-1).max(-1)
    return picked, log_probs


def _decode(
    policy: Policy,
    decoder: _PackedDecoder | PlainDecoder,
    seeds: list[int],
    sampling: SamplingOptions,
    device: torch.device,
) -> list[Trajectory]:
    limit = sampling.max_new_tokens
    # Each sample has its own random numbers, so it does not depend on the batch or the worker that it lands in.
    uniforms = torch.from_numpy(np.stack([np.random.default_rng(seed).random(limit) for seed in seeds])).to(device)
    stops = torch.tensor(sampling.stop_ids, dtype=torch.long, device=device)
    tokens = torch.zeros(len(seeds), limit, dtype=torch.long, device=device)
    log_probs = torch.zeros(len(seeds), limit, device=device)
    lengths = torch.zeros(len(seeds), dtype=torch.long, device=device)
    rows = torch.arange(len(seeds), device=device)
    active = torch.ones(len(seeds), dtype=torch.bool, device=device)
    hidden = decoder.prefill()
    for t in range(limit):
        beat("sampling")
        picked, log_prob = next_tokens(policy, hidden, sampling.temperature, uniforms[rows, t])
        tokens[rows, t], log_probs[rows, t] = picked, log_prob
        lengths[rows] += active
        active &= ~torch.isin(picked, stops)
        remaining = int(active.sum())
        if not remaining or t == limit - 1:
            break
        if remaining <= (1 - DROP_SHARE) * len(rows):
            kept = active.nonzero()[:, 0]
            decoder.keep(kept)
            rows, picked, active = rows[kept], picked[kept], active[kept]
        hidden = decoder.step(picked)
    columns = zip(tokens.int().cpu().numpy(), log_probs.cpu().numpy(), lengths.tolist(), strict=True)
    return [Trajectory(ids[:length], values[:length]) for ids, values, length in columns]


@torch.no_grad()
def generate(
    policy: Policy, requests: Sequence[SamplingRequest], sampling: SamplingOptions, device: torch.device
) -> list[list[Trajectory]]:
    """Sample answers, as one list per request. The checkpoint's own generation config is ignored."""
    if not requests:
        return []
    if not policy.packed:
        return [_decode(policy, PlainDecoder(policy, r, device), r.seeds, sampling, device) for r in requests]
    decoder = _PackedDecoder(policy, requests, sampling.max_new_tokens, device)
    samples = iter(_decode(policy, decoder, [seed for r in requests for seed in r.seeds], sampling, device))
    return [[next(samples) for _ in request.seeds] for request in requests]
