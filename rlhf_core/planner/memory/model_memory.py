"""The footprint of a policy, critic, reference or reward model: what `ModelWorker` and DeepSpeed allocate."""

from ...config.cluster import Layout, ModelRole
from ...storage.store import TRANSFERS
from ..measure.model_shape import adapter_sizes
from ..workload import BatchShape, PlannedModel
from . import activations, footprints
from .activations import ForwardPass
from .footprints import ACTIVATIONS, Conditions, Footprint, MemoryPart, Place, moved_to_host, total_size

# Copies of limits in modules that import torch. A test keeps them equal.
BUCKET_ELEMENTS = 50_000_000
FILE_ELEMENTS = 2**24
MOST_PREFETCHED = 1_000_000_000
PIECE_ELEMENTS_CPU = 2**20
PIECE_ELEMENTS_DEVICE = 2**26
SHARD_BYTES = 2**31

#: The gradients that DeepSpeed flattens for one all-reduce, without ZeRO.
ALL_REDUCE_ELEMENTS = 500_000_000
#: The bytes of a weight in NF4: 4 bits, and its share of one fp32 scale for 64 weights.
NF4_BYTES = 1 / 2 + 4 / 64
#: The bytes for each weight of a layer while it is being quantised, as measured on a CPU.
QUANTISING_BYTES = 16

_MASTER_WEIGHTS = "fp32 weights"


def model_footprint(model: PlannedModel, role: ModelRole, conditions: Conditions, takes_turns: bool) -> Footprint:
    """Count what one rank of a model holds in each phase. `takes_turns` says that other models share its devices."""
    rank = _RankMemory(model, role.layout(), role.worker_count, conditions)
    sleeps = role.sleep and takes_turns

    weights = rank.weights()
    resting = [*weights, *rank.optimiser_state()]
    computing = [*resting, *rank.gathered_weights()]

    phases = {
        footprints.IDLE: rank.asleep() if sleeps and conditions.on_gpu else resting,
        footprints.LOADING: [*weights, *rank.loading()],
        footprints.SCORING: [*computing, *rank.scoring()],
    }
    if model.learns:
        started = [*weights, *rank.optimiser_state(has_stepped=False)]
        phases[footprints.STARTED] = started
        phases[footprints.BUILDING] = [*started, *rank.building()]
        phases[footprints.TRAINING] = [*computing, *rank.training()]
        phases[footprints.STEPPING] = [*resting, *rank.stepping()]
        phases[footprints.SAVING] = [*resting, *rank.saving()]
    if model.name == "policy" and model.learns:
        phases[footprints.EXPORTING] = [*resting, *rank.exporting()]
    if model.name == "policy" and conditions.sync_bucket:
        phases[footprints.SYNCING] = [*resting, *rank.syncing()]

    uses_deepspeed = bool(model.learns) or rank.is_sharded
    return Footprint(footprints.memory_by_phase(phases, conditions, uses_deepspeed, trims_heap=sleeps))


class _RankMemory:
    """The memory formulas for one rank of a model under one layout."""

    def __init__(self, model: PlannedModel, layout: Layout, ranks: int, conditions: Conditions) -> None:
        self.model = model
        self.shape = model.shape
        self.layout = layout
        self.ranks = ranks
        self.conditions = conditions

        self.element_bytes = conditions.element_bytes
        #: The bytes of an element's copy in fp32, which only a 16-bit model makes.
        self.fp32_copy_bytes = 4 if conditions.is_16_bit else 0

        self.zero_stage = layout.zero_stage
        #: Whether each rank holds only its share of the weights.
        self.is_sharded = self.zero_stage == 3 and not self.shape.is_encoder
        self.offloads_optimiser = "optimizer" in layout.offload
        self.offloads_weights = "parameters" in layout.offload

        # These four count elements.
        #: All the parameters that learn.
        self.trained = model.trained_elements
        #: The largest tensor among them.
        self.largest_trained = self.shape.largest_tensor
        if model.lora:
            self.largest_trained = adapter_sizes(self.shape, model.lora).largest_tensor
        #: The parameters whose optimiser state this rank holds.
        self.partition = self.trained / ranks if self.zero_stage else self.trained
        #: What DeepSpeed reduces or gathers at a time.
        self.bucket = min(BUCKET_ELEMENTS, self.shape.elements // 16)

        quantised = self.shape.quantisable if model.is_quantised else 0
        unquantised = self.shape.elements - quantised
        #: The whole model, without adapters.
        self.weight_bytes = self.element_bytes * unquantised + NF4_BYTES * quantised
        self.largest_tensor_bytes = self.element_bytes * self.shape.largest_tensor

    # What the rank holds all the time.

    def weights(self) -> list[MemoryPart]:
        """Return the model's weights, with any adapters."""
        base = self._base_weights()
        if not self.model.lora:
            return [base]

        parts = [base, self._adapters()]
        if base.what == footprints.MAPPED_WEIGHTS:
            # DeepSpeed's first broadcast writes to the mapped weights of every rank but the first, which copies them.
            share_of_ranks = 1 - 1 / self.ranks
            parts.append(MemoryPart("weights", self.weight_bytes * share_of_ranks))
        return parts

    def _base_weights(self) -> MemoryPart:
        if self.is_sharded:
            place: Place = "host" if self.offloads_weights else "device"
            return MemoryPart("weights", self.weight_bytes / self.ranks, place)

        trains_all_weights = self.model.learns and not self.model.lora
        if self.model.is_quantised or trains_all_weights:  # they differ from their files, so they cannot be mapped
            return MemoryPart("weights", self.weight_bytes)
        return footprints.whole_weights(self.model, self.conditions, self.weight_bytes)

    def _adapters(self) -> MemoryPart:
        shards = self.ranks if self.is_sharded else 1
        return MemoryPart("adapters", self.element_bytes * self.trained / shards)

    def optimiser_state(self, has_stepped: bool = True) -> list[MemoryPart]:
        """Return the optimiser's state and buffers, which stay allocated between steps."""
        if not self.trained:
            return []
        place: Place = "host" if self.offloads_optimiser else "device"
        fp32_partition = 4 * self.partition

        parts = []
        steps_in_place = not self.conditions.is_16_bit and self.zero_stage in (0, 3) and not self.offloads_optimiser
        if not steps_in_place:
            parts.append(MemoryPart(_MASTER_WEIGHTS, fp32_partition, place))

        allocates_moments_at_start = self.zero_stage == 0 and self.conditions.is_16_bit
        if has_stepped or allocates_moments_at_start:
            parts.append(MemoryPart("Adam's moments", 2 * fp32_partition, place))

        if self.model.keeps_average:
            parts.append(MemoryPart("moving average", 4 * self.trained / self.ranks, "host"))
        if self.layout.offload_activations:
            parts.append(self._offloaded_activations())
        if self.is_sharded:
            parts.append(MemoryPart("gradients", fp32_partition, place))
            parts.append(MemoryPart("buckets", 4 * self.bucket))
        if self.offloads_optimiser:
            parts.append(MemoryPart("gradients", fp32_partition, "host"))
        if self.offloads_optimiser and not self.is_sharded:
            parts += self._offload_buffers()
        return parts

    def _offloaded_activations(self) -> MemoryPart:
        """Return the pinned buffers for each layer's input, which hold a full micro-batch or the longest pass."""
        tokens: float = self.layout.micro_batch_tokens
        for batch in self.model.learns:
            first_pass = self._largest_passes(batch)[0]
            tokens = max(tokens, first_pass.tokens)
        layer_inputs = activations.checkpointed_per_token(self.shape, self.element_bytes)
        return MemoryPart(ACTIVATIONS, tokens * layer_inputs, "host")

    def _offload_buffers(self) -> list[MemoryPart]:
        """Return the buffers through which ZeRO-1 and ZeRO-2 reach an optimiser on the host."""
        sum_over_micro_batches = self.element_bytes * self.partition if self.zero_stage == 1 else 0
        returning_weights = self.element_bytes * (self.partition + self.largest_trained)
        tensor_in_transit = self.element_bytes * self.largest_trained
        return [
            MemoryPart("offload buffers", sum_over_micro_batches + returning_weights, "host"),
            MemoryPart("offload buffers", tensor_in_transit),
        ]

    def asleep(self) -> list[MemoryPart]:
        """Return all that the rank holds after `ModelWorker.sleep`."""
        weights = self.weights()
        if not self.trained:
            return weights if self.is_sharded else moved_to_host(weights)

        state = self.optimiser_state()
        if self.offloads_weights:
            return [*weights, *state]

        # A learner cannot move before its first step. So what it has on the GPU until then counts as well.
        before_first_step = [*weights, *self.optimiser_state(has_stepped=False)]
        on_device = [part for part in before_first_step if part.place == "device"]

        if self.zero_stage == 0:
            moved = [part for part in state if part.what != _MASTER_WEIGHTS]
        elif self.model.lora and not self.is_sharded:
            moved = [self._adapters(), *state]
        else:
            moved = [*weights, *state]
        return [*on_device, *moved_to_host(moved)]

    # What it adds while it starts.

    def loading(self) -> list[MemoryPart]:
        """Return the buffers for reading the weights from their files."""
        reads_tensor_by_tensor = self.is_sharded or self.model.is_quantised
        if not reads_tensor_by_tensor:
            return footprints.host_copy(self.model, self.conditions)

        parts = [
            MemoryPart("tensor being read", self.largest_tensor_bytes, "host"),
            MemoryPart("tensor being read", self.largest_tensor_bytes, "device"),
        ]
        if self.model.is_quantised:
            parts.append(MemoryPart("layer being quantised", QUANTISING_BYTES * self.shape.largest_linear))
        return parts

    def building(self) -> list[MemoryPart]:
        """Return the copies that DeepSpeed makes while it flattens the trained weights into one buffer."""
        trained_bytes = self.element_bytes * self.trained
        if self.is_sharded:  # the shards are moved into one buffer by way of the host
            return [MemoryPart("flattening", trained_bytes / self.ranks, "host")]
        if self.zero_stage == 0:
            return []

        # DeepSpeed flattens the weights on the host if the GPU has no room for a second copy.
        two_copies = 2 * trained_bytes
        if self.conditions.on_gpu and two_copies > 0.9 * self.conditions.gpu_memory:
            return [MemoryPart("flattening", two_copies, "host")]

        master_weights = 0 if self.offloads_optimiser else 4 * self.partition
        return [MemoryPart("flattening", max(trained_bytes - master_weights, master_weights))]

    # What it adds in a forward or backward pass.

    def gathered_weights(self) -> list[MemoryPart]:
        """Return the weights that ZeRO-3 has gathered: the module in use, and those prefetched or kept for reuse."""
        makes_copies = self.is_sharded and (self.ranks > 1 or self.offloads_weights)
        if not makes_copies:
            return []

        in_use = self.shape.largest_tensor
        prefetched = min(self.shape.largest_layer, MOST_PREFETCHED) if self.conditions.on_gpu else 0
        live = max(4 * self.bucket, 2 * prefetched)
        size = self.element_bytes * (in_use + live)
        return [MemoryPart("gathered weights", min(self.weight_bytes, size))]

    def scoring(self) -> list[MemoryPart]:
        """Return the memory of the costliest forward pass without gradients."""
        passes = self._largest_passes(self.model.reads)
        sizes = []
        for forward in passes:
            per_token = activations.working_per_token(self.shape, forward.row_tokens, self.element_bytes)
            sizes.append(forward.tokens * per_token)
        return [MemoryPart(ACTIVATIONS, max(sizes)), *self._logits(passes[0]), *self._dequantised_layer()]

    def training(self) -> list[MemoryPart]:
        """Return the memory of a step's costliest forward and backward pass."""
        passes = []
        for batch in self.model.learns:
            passes += self._largest_passes(batch)

        candidates = []
        for index, forward in enumerate(passes):
            parts = [
                self._training_activations(forward),
                *self._logits(forward),
                *self._dequantised_layer(),
                MemoryPart("gradients", self._gradient_bytes(is_first_pass=index == 0, is_only_pass=len(passes) == 1)),
            ]
            candidates.append(parts)
        return max(candidates, key=total_size)

    def _largest_passes(self, batch: BatchShape) -> list[ForwardPass]:
        return activations.largest_passes(self.shape, batch, self.ranks, self.layout.micro_batch_tokens)

    def _training_activations(self, forward: ForwardPass) -> MemoryPart:
        per_token = activations.learning_per_token(
            self.shape,
            forward.row_tokens,
            self.conditions,
            has_adapters=self.model.lora is not None,
            checkpoints=self.layout.gradient_checkpointing,
        )
        if forward.has_branches:
            per_token += activations.gathered_per_token(self.shape, self.conditions, self.layout.gradient_checkpointing)
        size = forward.tokens * per_token
        if self.layout.offload_activations:  # the layers' inputs wait on the host
            size -= forward.tokens * activations.checkpointed_per_token(self.shape, self.element_bytes)
        return MemoryPart(ACTIVATIONS, size)

    def _logits(self, forward: ForwardPass) -> list[MemoryPart]:
        if self.model.kind != "policy":
            return []
        return [MemoryPart("logits", activations.logit_bytes(self.shape, forward.answer_tokens, self.conditions))]

    def _dequantised_layer(self) -> list[MemoryPart]:
        """Return the one 4-bit layer that is in use, in the working precision."""
        if not self.model.is_quantised:
            return []
        return [MemoryPart("dequantised layer", self.element_bytes * self.shape.largest_linear)]

    def _gradient_bytes(self, is_first_pass: bool, is_only_pass: bool) -> float:
        """Count the gradients held during a backward pass. All passes but a step's first find some already there."""
        # A matrix's gradient exists whole before it is added or reduced. A tied embedding gets two.
        newest = self.element_bytes * self.largest_trained
        if self.shape.tied and self.model.kind == "policy":
            newest *= 2
        newest_in_fp32 = self.fp32_copy_bytes * self.largest_trained

        if self.zero_stage < 2:
            if not is_only_pass:  # the passes are summed in fp32
                earlier = 4 * self.trained + newest_in_fp32
            elif not self.conditions.on_gpu:  # new gradients do not fit the holes that the freed activations leave
                earlier = self.element_bytes * self.trained
            else:
                earlier = 0
            return earlier + newest

        buckets = 0
        if self.zero_stage == 2:
            # On a GPU, one bucket is reduced while the next fills.
            bucket_count = 2 if self.conditions.on_gpu else 1
            buckets = bucket_count * 4 * self.bucket

        if self.zero_stage == 3 or self.offloads_optimiser:  # `optimiser_state` has counted them
            reduced = 0.0
        elif self.conditions.is_16_bit:
            reduced = 4 * self.partition
        else:
            reduced = 4 * min(self.trained, self.partition + self.largest_trained)
            if not is_first_pass:  # the sum of the earlier passes lies beside this pass's partition
                reduced *= 2
        return reduced + buckets + newest + newest_in_fp32

    # What it adds in an optimiser step.

    def stepping(self) -> list[MemoryPart]:
        """Return the gradients, and their copies, that an optimiser step holds.

        ZeRO takes the gradients' norm in fp64, a tensor at a time. Then it flattens them and converts them to fp32.
        """
        if self.zero_stage == 0:
            return self._stepping_without_zero()
        if self.is_sharded:
            return self._stepping_under_zero_3()
        return self._stepping_under_zero_1_or_2()

    def _stepping_without_zero(self) -> list[MemoryPart]:
        gradients = self.element_bytes * self.trained

        all_reduce = 0
        if self.ranks > 1:
            all_reduce = (self.element_bytes + self.fp32_copy_bytes) * min(self.trained, ALL_REDUCE_ELEMENTS)

        piece_in_fp32 = 0
        if not self.conditions.has_kernels:
            piece = PIECE_ELEMENTS_DEVICE if self.conditions.on_gpu else PIECE_ELEMENTS_CPU
            piece_in_fp32 = self.fp32_copy_bytes * min(self.trained, piece)

        return [MemoryPart("gradients", gradients + max(all_reduce, piece_in_fp32))]

    def _stepping_under_zero_3(self) -> list[MemoryPart]:
        largest_shard = self.largest_trained / self.ranks
        norm_in_fp64 = 8 * largest_shard

        flattened = 0.0
        if not self.offloads_optimiser:
            sub_group = min(self.partition, 2 * self.bucket + largest_shard)
            flattened = (self.element_bytes + self.fp32_copy_bytes) * sub_group

        return [MemoryPart("gradients", max(norm_in_fp64, flattened))]

    def _stepping_under_zero_1_or_2(self) -> list[MemoryPart]:
        held: float
        if self.zero_stage == 1:
            held = self.trained
        elif self.offloads_optimiser:
            held = 0
        else:
            held = min(self.partition + self.largest_trained, self.trained)
        norm_in_fp64 = 8 * self.largest_trained
        before_flattening = self.element_bytes * (held + self.bucket) + norm_in_fp64

        if self.offloads_optimiser:
            return [MemoryPart("gradients", before_flattening)]

        flattened = (self.element_bytes + self.fp32_copy_bytes) * self.partition
        unflattened_partition = self.element_bytes * self.partition
        beside_flattened = max(before_flattening - flattened, unflattened_partition)
        return [MemoryPart("gradients", beside_flattened), MemoryPart("gradients", flattened, is_flat=True)]

    # What it adds while it sends or writes its weights.

    def syncing(self) -> list[MemoryPart]:
        """Return the buffers for sending the weights to the sampler."""
        bucket = self.conditions.largest_bucket(self.shape)
        if self.conditions.transport == "nccl":
            return [self._whole_tensor(), MemoryPart("sync buffer", bucket)]
        if self.conditions.transport == "ipc":  # the bucket, and IPC's buffer for it
            return [self._whole_tensor(), MemoryPart("sync buffer", 2 * bucket)]
        return [*self._host_buffer("sync buffer", bucket, shared_key="sync source"), self._whole_tensor()]

    def exporting(self) -> list[MemoryPart]:
        """Return the buffers for writing the trained model's files."""
        rank_share = self.conditions.model_bytes(self.shape) / self.ranks
        one_file = self._host_buffer("export buffer", min(SHARD_BYTES, rank_share))

        # Each tensor is tested for NaN on the way.
        nan_test_bytes = (self.element_bytes + 2) * self.shape.largest_tensor
        nan_test = MemoryPart("export buffer", nan_test_bytes, "host", shared_key=f"{self.model.name} check")
        return [*one_file, self._whole_tensor(), nan_test]

    def saving(self) -> list[MemoryPart]:
        """Return the buffers for the few files of a checkpoint that are being written.

        A save in the background holds all the files, which `Forecast.checkpoint_copy` counts.
        """
        rank_share = self.model.checkpoint_bytes / self.ranks
        files_in_transfer = TRANSFERS * 4 * FILE_ELEMENTS
        return [MemoryPart("checkpoint buffer", min(rank_share, files_in_transfer), "host")]

    def _host_buffer(self, what: str, size: float, shared_key: str | None = None) -> list[MemoryPart]:
        """Return a buffer for weights that leave through host memory. A CPU copies only sharded or adapted weights."""
        if self.conditions.on_gpu or self.is_sharded or self.model.lora:
            return [MemoryPart(what, size, "host", shared_key)]
        return []

    def _whole_tensor(self) -> MemoryPart:
        """Return the tensor that is about to leave: gathered from its shards, or merged with its adapter in fp32."""
        gathered = self.largest_tensor_bytes if self.is_sharded else 0
        merged = 2 * 4 * self.shape.largest_linear if self.model.lora else 0
        return MemoryPart("gathered weights", max(gathered, merged))
