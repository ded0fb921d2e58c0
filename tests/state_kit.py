import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from rlhf_core.algorithms.objectives import LanguageModelling
from rlhf_core.storage.chunks import decode_indexes
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import Group
from rlhf_core.workers.specs import LossTask, TrainingExample

#: Every ZeRO stage with every offload setting that it has.
LAYOUTS = [
    {"zero_stage": stage, "offload": offload}
    for stage, offloads in {
        0: [()],
        1: [(), ("optimizer",)],
        2: [(), ("optimizer",)],
        3: [(), ("optimizer",), ("parameters",), ("optimizer", "parameters")],
    }.items()
    for offload in offloads
]


def layout_name(layout):
    return "-".join([f"zero{layout['zero_stage']}", *layout["offload"]])


def save(remote, place, in_background=True):
    saved = remote.start_save(place, in_background)
    remote.finish_save()
    return saved


def state_of(remote, part=None):
    """The learner's saved tensors: all, or one part of each parameter by the model's own names."""
    with tempfile.TemporaryDirectory() as folder:
        saved, pieces = save(remote, Store(folder)), defaultdict(list)
        for chunk in sorted(decode_indexes(Path(folder, name).read_bytes() for name in saved["indexes"])):
            pieces[chunk.key].append(np.fromfile(Path(folder, chunk.file), "f4", chunk.length, offset=chunk.offset))
    shapes = {key: saved["shapes"][key.rpartition(":")[0]] for key in pieces}
    state = {key: torch.from_numpy(np.concatenate(pieces[key])).view(shapes[key]) for key in pieces}
    if part is None:
        return state
    return {key[len("model.") : -len(part) - 1]: x for key, x in state.items() if key.endswith(f":{part}")}


def imitate(groups: list[Group]):
    return [LossTask(LanguageModelling(sum(g.trained_tokens for g in groups)), [TrainingExample(g) for g in groups])]
