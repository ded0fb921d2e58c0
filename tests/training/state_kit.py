import tempfile
from pathlib import Path

from safetensors.torch import load_file

from rlhf_core.algorithms.objectives import LanguageModelling
from rlhf_core.modeling.groups import Group
from rlhf_core.storage.store import Store
from rlhf_core.workers.specs import Example, Task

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


def state_of(remote, part=None):
    """The learner's saved tensors: all, or one part of each parameter by the model's own names."""
    with tempfile.TemporaryDirectory() as folder:
        files = remote.save(Store(folder))["files"]
        state = {key: x.clone() for file in files for key, x in load_file(Path(folder) / file).items()}
    if part is None:
        return state
    return {key[len("model.") : -len(part) - 1]: x for key, x in state.items() if key.endswith(f":{part}")}


def imitate(groups: list[Group]):
    return [Task(LanguageModelling(sum(g.trained_tokens for g in groups)), [Example(g) for g in groups])]
