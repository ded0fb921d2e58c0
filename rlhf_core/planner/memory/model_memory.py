"""The footprint of a policy, critic, reference or reward model: what `ModelWorker` and DeepSpeed allocate."""

import itertools

from ...config.cluster import Layout, ModelRole
from ...storage.store import TRANSFERS
from ..measure.model_shape import adapter_sizes
from ..workload import PlannedModel
from . import activations, footprints
from .footprints import Conditions, Footprint, MemoryPart, Place, host_copy, memory_by_phase, on_host, whole_weights

#: Copies of limits in modules that import torch. A test keeps them equal.
BUCKET_ELEMENTS = 50_000_000
FILE_ELEMENTS = 2**24
MOST_PREFETCHED = 1_000_000_000
PIECE_ELEMENTS = {False: 2**20, True: 2**26}
SHARD_BYTES = 2**31
#: Gradients that DeepSpeed flattens for one all-reduce, without ZeRO.
ALL_REDUCE_ELEMENTS = 500_000_000
#: Bytes of a weight in NF4: 4 bits, and its share of one fp32 scale for 64 weights.
NF4_WIDTH = 1 / 2 + 4 / 64
#: Bytes for each weight of a layer while it is being quantised, as measured on a CPU.
QUANTISING_WIDTH = 16


class _Rank:
    """One rank of a model under a layout. Counts are elements, and `width` turns them into bytes."""

    def __init__(self, model: PlannedModel, layout: Layout, ranks: int, conditions: Conditions) -> None:
        shape = model.shape
        self.model, self.shape, self.layout, self.ranks, self.conditions = model, shape, layout, ranks, conditions
        self.width = conditions.width
        self.stage = layout.zero_stage
        self.total, self.largest = shape.elements, shape.largest_tensor
        self.trained, self.largest_trained = self.total * bool(model.learns), self.largest
        if model.lora:
            self.trained, self.largest_trained = adapter_sizes(shape, model.lora)
        quantised = shape.quantisable * model.is_quantised
        self.weight_bytes = self.width * (self.total - quantised) + NF4_WIDTH * quantised
        self.sharded = self.stage == 3 and not shape.is_encoder
        self.shard = self.trained / ranks if self.stage else self.trained
        self.bucket = min(BUCKET_ELEMENTS, self.total // 16)
        self.offloads = "optimizer" in layout.offload

    def weights(self) -> list[MemoryPart]:
        size = self.weight_bytes
        adapters = MemoryPart("adapters", self.width * self.trained / (self.ranks if self.sharded else 1))
        if self.sharded:
            whole = MemoryPart(
                "weights", size / self.ranks, "host" if "parameters" in self.layout.offload else "device"
            )
        elif self.model.is_quantised or (self.model.learns and not self.model.lora):
            whole = MemoryPart("weights", size)
        else:
            whole = whole_weights(self.model, self.conditions, size)
        if not self.model.lora:
            return [whole]
        # DeepSpeed's first broadcast writes to the mapped weights of every rank but the first, which copies them.
        return [whole, adapters, MemoryPart("weights", size * (1 - 1 / self.ranks) * (whole.what == footprints.MAPPED))]

    def _host_activations(self) -> MemoryPart:
        """The pinned buffers for each layer's input, which hold a full micro-batch or the longest pass."""
        budget = self.layout.micro_batch_tokens
        passes = (activations.largest_passes(self.shape, term, self.ranks, budget)[0] for term in self.model.learns)
        tokens = max(budget, *(one.tokens for one in passes))
        return MemoryPart("activations", tokens * activations.checkpointed_per_token(self.shape, self.width), "host")

    def optimiser(self, stepped: bool = True) -> list[MemoryPart]:
        """The optimiser's state and buffers, which stay allocated between steps."""
        if not self.trained:
            return []
        place: Place = "host" if self.offloads else "device"
        is_own_master = self.width == 4 and self.stage in (0, 3) and not self.offloads
        parts = [
            MemoryPart("fp32 weights", 0 if is_own_master else 4 * self.shard, place),
            MemoryPart("Adam's moments", 8 * self.shard * (stepped or (self.stage == 0 and self.width == 2)), place),
            MemoryPart("moving average", 4 * self.trained / self.ranks * self.model.keeps_average, "host"),
        ]
        if self.layout.offload_activations:
            parts.append(self._host_activations())
        if self.sharded:
            parts += [MemoryPart("gradients", 4 * self.shard, place), MemoryPart("buckets", 4 * self.bucket)]
        if self.offloads:
            parts.append(MemoryPart("gradients", 4 * self.shard, "host"))
        if self.offloads and not self.sharded:  # a sum over micro-batches, and the new weights on their way back
            summed = self.width * self.shard * (self.stage == 1)
            parts.append(
                MemoryPart("offload buffers", summed + self.width * (self.shard + self.largest_trained), "host")
            )
            parts.append(MemoryPart("offload buffers", self.width * self.largest_trained))
        return parts

    def gathered(self) -> list[MemoryPart]:
        """The weights that ZeRO-3 has gathered: the module in use, and those prefetched or kept for reuse."""
        ahead = min(self.shape.largest_layer, MOST_PREFETCHED) * self.conditions.on_gpu
        size = min(self.weight_bytes, self.width * (self.largest + max(4 * self.bucket, 2 * ahead)))
        needs_copies = self.sharded and (self.ranks > 1 or "parameters" in self.layout.offload)
        return [MemoryPart("gathered weights", size * needs_copies)]

    def dequantised(self) -> MemoryPart:
        """The one 4-bit layer that is in use, in the working precision."""
        return MemoryPart("dequantised layer", self.width * self.shape.largest_linear * self.model.is_quantised)

    def gradients(self, repeated: bool, summed: bool) -> list[MemoryPart]:
        """The gradients held during a backward pass. A matrix's gradient exists whole before it is added or reduced.

        Those of several passes are `summed` in fp32.
        """
        newest = self.width * self.largest_trained * (2 if self.shape.tied and self.model.kind == "policy" else 1)
        widened = 4 * self.largest_trained * (self.width == 2)
        if self.stage < 2:
            earlier = 4 * self.trained + widened if summed else self.width * self.trained * repeated
            return [MemoryPart("gradients", earlier + newest)]
        # With overlap, one bucket is reduced while the next fills.
        buckets = 4 * self.bucket * (1 + self.conditions.on_gpu) * (self.stage == 2)
        if self.stage == 3 or self.offloads:
            held = 0.0
        elif self.width == 2:
            held = 4 * self.shard
        else:  # this pass's partition, and the sum of the earlier ones
            held = 4 * min(self.trained, self.shard + self.largest_trained) * (1 + repeated)
        return [MemoryPart("gradients", held + buckets + newest + widened)]

    def stepping(self) -> list[MemoryPart]:
        widened = 4 if self.width == 2 else 0
        if self.stage == 0:
            flattened = (self.width + widened) * min(self.trained, ALL_REDUCE_ELEMENTS) * (self.ranks > 1)
            widest = 0 if self.conditions.has_kernels else min(self.trained, PIECE_ELEMENTS[self.conditions.on_gpu])
            return [MemoryPart("gradients", self.width * self.trained + max(flattened, widened * widest))]
        # The gradients' norm is taken in fp64, a tensor at a time. Then they are flattened and widened.
        if self.sharded:
            piece = self.largest_trained / self.ranks
            sub_group = min(self.shard, 2 * self.bucket + piece) * (not self.offloads)
            return [MemoryPart("gradients", max(8 * piece, (self.width + widened) * sub_group))]
        held = self.trained if self.stage == 1 else 0 if self.offloads else self.shard + self.largest_trained
        before = self.width * (min(held, self.trained) + self.bucket) + 8 * self.largest_trained
        flat = (self.width + widened) * self.shard * (not self.offloads)
        rest = max(before - flat, self.width * self.shard * (not self.offloads))
        return [MemoryPart("gradients", rest), MemoryPart("gradients", flat, is_flat=True)]

    def building(self) -> list[MemoryPart]:
        size = self.width * self.trained
        if self.sharded:  # the shards are moved into one buffer by way of the host
            return [MemoryPart("flattening", size / self.ranks, "host")]
        if self.stage == 0:
            return []
        # DeepSpeed flattens the weights on the host if the GPU has no room for a second copy.
        if self.conditions.on_gpu and 2 * size > 0.9 * self.conditions.gpu_memory:
            return [MemoryPart("flattening", 2 * size, "host")]
        master = 0 if self.offloads else 4 * self.shard
        return [MemoryPart("flattening", max(size - master, master))]

    def _logits(self, largest: activations.Pass) -> MemoryPart:
        size = activations.logit_bytes(self.shape, largest.answer_tokens, self.conditions)
        return MemoryPart("logits", size * (self.model.kind == "policy"))

    def scoring(self) -> list[MemoryPart]:
        passes = activations.largest_passes(self.shape, self.model.reads, self.ranks, self.layout.micro_batch_tokens)
        size = max(one.tokens * activations.working_per_token(self.shape, one.span, self.width) for one in passes)
        return [MemoryPart("activations", size), self._logits(passes[0]), self.dequantised()]

    def _learning(self, one: activations.Pass, repeated: bool, summed: bool) -> list[MemoryPart]:
        adapters, checkpoints = self.model.lora is not None, self.layout.gradient_checkpointing
        size = one.tokens * activations.learning_per_token(self.shape, one.span, self.conditions, adapters, checkpoints)
        # On a CPU, new gradients do not fit the holes that the freed activations leave.
        gradients = self.gradients(repeated or (self.stage < 2 and not self.conditions.on_gpu), summed)
        parts = [MemoryPart("activations", size)]
        if self.layout.offload_activations:
            parts = [
                MemoryPart(
                    "activations", size - one.tokens * activations.checkpointed_per_token(self.shape, self.width)
                )
            ]
        return [*parts, self._logits(one), self.dequantised(), *gradients]

    def training(self) -> list[MemoryPart]:
        """Memory of a step's costliest forward and backward pass. All but the first find gradients already there."""
        budget = self.layout.micro_batch_tokens
        terms = (activations.largest_passes(self.shape, term, self.ranks, budget) for term in self.model.learns)
        largest = list(itertools.chain.from_iterable(terms))
        passes = [self._learning(one, index > 0, len(largest) > 1) for index, one in enumerate(largest)]
        return max(passes, key=lambda parts: sum(part.size for part in parts))

    def _outgoing(self, what: str, size: float, key: str | None) -> list[MemoryPart]:
        """Buffers for sending whole weights through host memory. A CPU copies only sharded or adapted weights."""
        is_copy = self.conditions.on_gpu or self.sharded or self.model.lora is not None
        whole = self.width * self.largest * self.sharded
        merging = 8 * self.shape.largest_linear * (self.model.lora is not None)
        return [MemoryPart(what, size * is_copy, "host", key), MemoryPart("gathered weights", max(whole, merging))]

    def syncing(self) -> list[MemoryPart]:
        size = self.conditions.largest_bucket(self.shape)
        on_device = {"nccl": 1, "ipc": 2}.get(self.conditions.transport, 0)  # the bucket, and IPC's buffer for it
        return [
            *self._outgoing("sync buffer", size * (not on_device), "sync source"),
            MemoryPart("sync buffer", size * on_device),
        ]

    def exporting(self) -> list[MemoryPart]:
        size = self.width * self.total / self.ranks
        # Each tensor is tested for NaN on the way.
        checking = MemoryPart("export buffer", (self.width + 2) * self.largest, "host", f"{self.model.name} check")
        return [*self._outgoing("export buffer", min(SHARD_BYTES, size), None), checking]

    def saving(self) -> list[MemoryPart]:
        """Buffers for the few files of a checkpoint that are being written. A save in the background holds them all."""
        size = min(self.model.checkpoint_bytes / self.ranks, 4 * FILE_ELEMENTS * TRANSFERS)
        return [MemoryPart("checkpoint buffer", size, "host")]

    def loading(self) -> list[MemoryPart]:
        if self.sharded or self.model.is_quantised:  # a tensor at a time
            read = [MemoryPart("tensor being read", self.width * self.largest, place) for place in ("host", "device")]
            quantising = QUANTISING_WIDTH * self.shape.largest_linear * self.model.is_quantised
            return [*read, MemoryPart("layer being quantised", quantising)]
        return host_copy(self.model, self.conditions, self.width * self.total)

    def asleep(self) -> list[MemoryPart]:
        """Memory held after `ModelWorker.sleep`. A learner cannot move before its first step, so both cases count."""
        if not self.trained:
            return self.weights() if self.sharded else on_host(self.weights())
        if "parameters" in self.layout.offload:
            return [*self.weights(), *self.optimiser()]
        early = [part for part in (*self.weights(), *self.optimiser(stepped=False)) if part.place == "device"]
        moved = self.weights()[1:] if self.model.lora and not self.sharded else self.weights()
        state = self.optimiser()
        if not self.stage:
            moved, state = [], [part for part in state if part.what != "fp32 weights"]
        return [*early, *on_host([*moved, *state])]


def model_footprint(model: PlannedModel, role: ModelRole, conditions: Conditions, takes_turns: bool) -> Footprint:
    rank = _Rank(model, role.layout(), role.worker_count, conditions)
    weights = rank.weights()
    resting = [*weights, *rank.optimiser()]
    sleeps = role.sleep and takes_turns
    phases = {
        footprints.IDLE: rank.asleep() if sleeps and conditions.on_gpu else resting,
        footprints.LOADING: [*weights, *rank.loading()],
        footprints.SCORING: [*resting, *rank.gathered(), *rank.scoring()],
    }
    if model.learns:
        phases[footprints.STARTED] = [*weights, *rank.optimiser(stepped=False)]
        phases[footprints.BUILDING] = [*phases[footprints.STARTED], *rank.building()]
        phases[footprints.TRAINING] = [*resting, *rank.gathered(), *rank.training()]
        phases[footprints.STEPPING] = [*resting, *rank.stepping()]
        phases[footprints.SAVING] = [*resting, *rank.saving()]
    if model.name == "policy" and model.learns:
        phases[footprints.EXPORTING] = [*resting, *rank.exporting()]
    if model.name == "policy" and conditions.sync_bucket:
        phases[footprints.SYNCING] = [*resting, *rank.syncing()]
    uses_deepspeed = bool(model.learns) or rank.sharded
    return Footprint(memory_by_phase(phases, conditions, uses_deepspeed, trims=sleeps))
