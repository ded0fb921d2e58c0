"""The built-in sampler's decoding loop for single answers: one prefill per prompt, a KV cache, finished rows dropped.

There is a second loop, in `episode_decoding.py`, for episodes of several turns. This one knows its whole batch from
the start, so all rows share one cache and one attention call, and the batch shrinks as rows finish. That is fast, and
repeats exactly because the batch is the same each time. An episode's batch depends on timing, so that loop has to
give up both savings to repeat exactly. The two round differently, and share only how a token is drawn.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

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
#: `draw` searches the vocabulary in buckets of this many tokens.
_BUCKET_TOKENS = 256


@dataclass
class _PrefillAttention:
    """Packed attention that also copies each prompt's keys and values into the cache rows of all its samples."""

    packed: PackedAttention
    cache: KvCache
    #: For each copy: the cache's row and slot that it goes to, and the pack's token that it comes from.
    rows: Tensor
    slots: Tensor
    sources: Tensor

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Store a layer's keys and values, and compute its attention."""
        self.cache.store_prompts(layer, k, v, self.rows, self.slots, self.sources)
        return self.packed.attend(layer, q, k, v, scale, window)


class _PackedDecoder:
    """Decodes the samples of many prompts together, with our KV cache. Each sample is one row."""

    def __init__(
        self, policy: Policy, requests: Sequence[SamplingRequest], new_tokens: int, device: torch.device
    ) -> None:
        self.policy = policy
        self.requests = requests
        self.device = device

        prompt_lengths = []
        for request in requests:
            prompt_lengths += [len(request.prompt)] * len(request.seeds)
        self.cache = KvCache(torch.tensor(prompt_lengths, device=device), new_tokens)

    def prefill(self) -> Tensor:
        """Read each prompt once, and return the hidden state at its end for each row."""
        prompts = [Group(request.prompt, []) for request in self.requests]
        budget = PREFILL_TOKENS_CPU if self.device.type == "cpu" else PREFILL_TOKENS_DEVICE

        hidden = []
        row = 0
        for indices in split_by_budget(prompts, budget):
            beat("reading prompts")
            batch = pack([prompts[index] for index in indices], self.device)
            tokens_by_prompt = batch.distinct.cpu().split([prompts[index].tokens for index in indices])

            copies = []
            last_tokens = []
            for index, sources in zip(indices, tokens_by_prompt, strict=True):
                slots = torch.arange(self.cache.end - len(sources), self.cache.end)
                for _ in self.requests[index].seeds:
                    copies.append(torch.stack([torch.full_like(slots, row), slots, sources]))
                    last_tokens.append(int(sources[-1]))
                    row += 1

            all_rows, all_slots, all_sources = torch.cat(copies, 1).to(self.device).unbind()
            attention = _PrefillAttention(batch.inputs["rlhf_attention"], self.cache, all_rows, all_slots, all_sources)
            batch = replace(batch, inputs={**batch.inputs, "rlhf_attention": attention})
            hidden.append(self.policy.hidden(batch)[0][last_tokens])
        return torch.cat(hidden)

    def keep(self, rows: Tensor) -> None:
        """Drop all rows but these."""
        self.cache.keep(rows)

    def step(self, tokens: Tensor) -> Tensor:
        """Add one token to each row, and return the rows' new hidden states."""
        positions = self.cache.open_slot()
        output = self.policy.backbone(
            input_ids=tokens[:, None], position_ids=positions, use_cache=False, rlhf_attention=self.cache
        )
        return output.last_hidden_state[:, 0]


class PlainDecoder:
    """Decodes one prompt's samples with the model's own cache. The rows have one length, so nothing is padded."""

    def __init__(self, policy: Policy, request: SamplingRequest, device: torch.device) -> None:
        self.model = policy.backbone
        self.ids = torch.tensor([request.prompt] * len(request.seeds), device=device)
        #: The rows that are still wanted. The model goes on computing all of them.
        self.rows = torch.arange(len(request.seeds), device=device)
        #: The model's cache, as a keyword argument for its next call.
        self.cache: dict[str, object] = {}

    def prefill(self) -> Tensor:
        """Read the tokens that the model has not cached, and return the hidden state at the end of each row."""
        new_ids = self.ids[:, -1:] if self.cache else self.ids
        output = self.model(input_ids=new_ids, use_cache=True, **self.cache)

        # The cache's name depends on the architecture and on the release of `transformers`.
        self.cache = {}
        for name in ("cache", "past_key_values", "cache_params"):
            if output.get(name) is not None:
                self.cache[name] = output[name]
                break
        return output.last_hidden_state[self.rows, -1]

    def keep(self, rows: Tensor) -> None:
        """Drop all rows but these."""
        self.rows = self.rows[rows]

    def step(self, tokens: Tensor) -> Tensor:
        """Add one token to each row, and return the rows' new hidden states."""
        column = self.ids[:, -1:].clone()
        column[self.rows, 0] = tokens
        self.ids = torch.cat([self.ids, column], dim=1)
        return self.prefill()


def draw(logits: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Sample a token for each row, by inverting its cumulative distribution at that row's random number.

    Returns the tokens and their log-probs. The search first finds a bucket of tokens and then a token within it. That
    is quicker than one long cumulative sum, and keeps the small probabilities that rounding would lose in one.
    """
    padding = -logits.shape[1] % _BUCKET_TOKENS
    probs = pad(logits.softmax(-1), (0, padding)).unflatten(1, (-1, _BUCKET_TOKENS))
    rows = torch.arange(len(probs), device=probs.device)

    bucket_sums = probs.sum(-1).double()
    bucket_ends = bucket_sums.cumsum(-1)
    point = uniform * bucket_ends[:, -1]
    bucket = (bucket_ends <= point[:, None]).sum(-1)

    token_ends = probs[rows, bucket].double().cumsum(-1)
    share_after_point = (bucket_ends[rows, bucket] - point) / bucket_sums[rows, bucket]
    share_before_point = (1 - share_after_point).clamp(0, 1 - 1e-12)
    offset = (token_ends <= share_before_point[:, None] * token_ends[:, -1:]).sum(-1)

    return bucket * _BUCKET_TOKENS + offset, probs[rows, bucket, offset].log()


def truncated(logits: Tensor, top_p: float, top_k: int | None) -> Tensor:
    """Rule out the unlikely tokens: those beyond the first `top_k`, and then those beyond a total of `top_p`."""
    vocabulary = logits.shape[1]
    likeliest, tokens = logits.topk(min(top_k or vocabulary, vocabulary))
    if top_p < 1:
        probs = likeliest.softmax(-1)
        likelier_total = probs.cumsum(-1) - probs
        likeliest = likeliest.masked_fill(likelier_total >= top_p, -torch.inf)
    return torch.full_like(logits, -torch.inf).scatter(1, tokens, likeliest)


def next_tokens(policy: Policy, hidden: Tensor, sampling: SamplingOptions, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Pick a token for each row of the last layer's output. Returns the tokens and their log-probs."""
    logits = policy.head.logits(hidden, sampling.temperature or 1.0)
    if not hidden.isfinite().all():
        raise FloatingPointError("the policy's outputs are NaN or infinite")
    if sampling.temperature:
        if sampling.is_truncated:
            logits = truncated(logits, sampling.top_p, sampling.top_k)
        return draw(logits, uniform)

    log_probs, likeliest = logits.log_softmax(-1).max(-1)
    return likeliest, log_probs


def _decode(
    policy: Policy,
    decoder: _PackedDecoder | PlainDecoder,
    requests: Sequence[SamplingRequest],
    sampling: SamplingOptions,
    device: torch.device,
) -> list[Trajectory]:
    """Write one answer for each seed, until each has a stop token or the most tokens that its request allows."""
    seeds = []
    limits = []
    for request in requests:
        seeds += request.seeds
        limits += [sampling.limit_for(request)] * len(request.seeds)
    row_limits = torch.tensor(limits, device=device)
    limit = max(limits)
    count = len(seeds)
    # Each sample has its own random numbers, so it does not depend on the batch or the worker that it lands in.
    uniforms = torch.from_numpy(np.stack([np.random.default_rng(seed).random(limit) for seed in seeds])).to(device)
    stop_ids = torch.tensor(sampling.stop_ids, dtype=torch.long, device=device)

    tokens = torch.zeros(count, limit, dtype=torch.long, device=device)
    log_probs = torch.zeros(count, limit, device=device)
    lengths = torch.zeros(count, dtype=torch.long, device=device)
    # The samples that are still in the decoder, and which of those have not stopped.
    rows = torch.arange(count, device=device)
    active = torch.ones(count, dtype=torch.bool, device=device)

    hidden = decoder.prefill()
    for position in range(limit):
        beat("sampling")
        picked, picked_log_probs = next_tokens(policy, hidden, sampling, uniforms[rows, position])
        tokens[rows, position] = picked
        log_probs[rows, position] = picked_log_probs
        lengths[rows] += active
        active &= ~torch.isin(picked, stop_ids)
        active &= position + 1 < row_limits[rows]

        remaining = int(active.sum())
        if remaining == 0:
            break
        if remaining <= (1 - DROP_SHARE) * len(rows):
            kept = active.nonzero()[:, 0]
            decoder.keep(kept)
            rows = rows[kept]
            picked = picked[kept]
            active = active[kept]
        hidden = decoder.step(picked)

    host_tokens = tokens.int().cpu().numpy()
    host_log_probs = log_probs.cpu().numpy()
    trajectories = []
    for row, length in enumerate(lengths.tolist()):
        trajectories.append(Trajectory(host_tokens[row, :length], host_log_probs[row, :length]))
    return trajectories


@torch.no_grad()
def generate(
    policy: Policy, requests: Sequence[SamplingRequest], sampling: SamplingOptions, device: torch.device
) -> list[list[Trajectory]]:
    """Sample answers, as one list per request. The checkpoint's own generation config is ignored."""
    if not requests:
        return []

    if not policy.packed:
        answers = []
        for request in requests:
            answers.append(_decode(policy, PlainDecoder(policy, request, device), [request], sampling, device))
        return answers

    longest = max(sampling.limit_for(request) for request in requests)
    decoder = _PackedDecoder(policy, requests, longest, device)
    samples = iter(_decode(policy, decoder, requests, sampling, device))
    return [list(itertools.islice(samples, len(request.seeds))) for request in requests]
