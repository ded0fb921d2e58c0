"""Our side: one rank of the policy in this process, with the layout that the plan chooses."""

from pathlib import Path
from typing import Any

import numpy as np

from rlhf_core.algorithms.rl_objectives import OnPolicyGradient, PolicyGradient
from rlhf_core.algorithms.selection import rl_function
from rlhf_core.config.cluster import Layout
from rlhf_core.config.files import build_settings
from rlhf_core.config.optimisation import Lora, Optimisation
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.diagnostics.throughput import learning_speed
from rlhf_core.models.files import ModelSource
from rlhf_core.planner.model_uses import ModelUse, StageModels, Work
from rlhf_core.planner.plan import plan_stage
from rlhf_core.stages.sft import imitation_task
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import Group
from rlhf_core.workers import device
from rlhf_core.workers.model import ModelWorker
from rlhf_core.workers.specs import LossTask, ModelSpec, TrainingExample

from .costs import top_costs
from .jobs import PROMPT, ROWS, STEPS, Job


def _planned_layout(job: Job, folder: Path, optimisation: Optimisation) -> Layout:
    work = Work("sft", ROWS)
    use = ModelUse("policy", ModelSource("the model", str(folder)), "policy", work, (work,), optimisation)
    settings = build_settings({"precision": "bf16", "data.max_length": job.tokens, "roles.policy.workers": 1})
    return plan_stage(folder.parent, settings, StageModels("benchmark", lambda _: [use])).cluster.roles.policy.layout()


def _task(job: Job) -> LossTask:
    groups = [Group(row[:PROMPT].tolist(), [row[PROMPT:]]) for row in job.rows()]
    if job.loss == "SFT":
        return imitation_task(groups)
    ppo, length = PpoSettings(algorithm="dapo"), job.tokens - PROMPT
    given = {"sampled_log_probs": np.full(length, -12, np.float32), "advantages": np.ones(length, np.float32)}
    gradient = PolicyGradient(rl_function(Path(), ppo, "loss"), ppo, ROWS * length, ROWS)
    return LossTask(OnPolicyGradient(gradient), [TrainingExample(group, given) for group in groups])


def measure(job: Job, folder: Path, threads: int) -> dict[str, Any]:
    optimisation = Optimisation(lora=Lora(rank=job.lora_rank))
    layout = _planned_layout(job, folder, optimisation)
    device.set_up(threads)
    device.join_group("127.0.0.1", device.listen("127.0.0.1"), 0, 1)
    worker = ModelWorker(ModelSpec(Store(str(folder)), "policy", layout, optimisation), "bf16")
    task = _task(job)
    for step in range(STEPS):
        worker.step([task], 1e-6, ROWS)
        if step == 0:
            worker.take_effort()
    speed = learning_speed([worker.take_effort()])
    measured = {"speed": speed["tokens_per_device_second"], "mfu": speed.get("mfu"), "layout": str(layout)}
    if job.is_profiled:
        return measured | {"costs": top_costs(lambda: worker.step([task], 1e-6, ROWS))}
    return measured
