"""The losses of GRPO's successors and of KTO, and their gradients under DeepSpeed, against TRL's own code."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from model_kit import plain_log_probs, random_groups, save_model, tiny_model
from tokenizer_kit import tiny_tokenizer
from torch.nn.utils.rnn import pad_sequence

from rlhf_core.algorithms.rl_objectives import PolicyGradient
from rlhf_core.algorithms.selection import preference_loss, rl_function
from rlhf_core.config.params import DpoSettings
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.stages.dpo import summed_log_probs
from rlhf_core.training.feedback_dataset import IS_GOOD
from rlhf_core.training.kto import unpaired_task
from rlhf_core.workers.specs import LossTask, TrainingExample

from .test_gradients import assert_gradients_match

pytestmark = pytest.mark.actors

#: The prompts are equally long, so that TRL pads none.
GROUPS = random_groups((3, 1, 2), (3, 20, 9), (3, 2, 2), (3, 7, 1))
LIMIT = 24
IN_TRL = {
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
}


def trl_loss(name, folder, model, old, advantages):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "beta": 0.0}
    config = GRPOConfig(str(folder), max_completion_length=LIMIT, **options, **IN_TRL[name])
    data = Dataset.from_list([{"prompt": "a"}])
    trainer = GRPOTrainer(model, lambda **_: [], config, data, processing_class=tiny_tokenizer())
    prompts = torch.tensor([group.prompt for group in GROUPS for _ in group.answers])
    answers = [torch.tensor(answer) for group in GROUPS for answer in group.answers]
    mask = pad_sequence([torch.ones_like(answer) for answer in answers], batch_first=True)
    inputs = {"prompt_ids": prompts, "prompt_mask": torch.ones_like(prompts), "num_items_in_batch": mask.sum()}
    inputs |= {"completion_ids": pad_sequence(answers, batch_first=True), "completion_mask": mask}
    inputs |= {"old_per_token_logps": pad_sequence(old, batch_first=True), "advantages": advantages}
    return trainer._compute_loss(model.eval(), inputs)


@pytest.mark.parametrize(("ranks", "micro_batch_tokens"), [(1, 1000), (2, 12)])
@pytest.mark.parametrize("name", IN_TRL)
def test_the_loss_and_its_gradient_are_trls(workers, tmp_path, name, ranks, micro_batch_tokens):
    ppo = PpoSettings(algorithm=name, samples_per_prompt=2, max_new_tokens=LIMIT)

    def algorithm(model, groups):
        torch.manual_seed(0)
        with torch.no_grad():  # far enough from the policy for every clip to be met on both sides
            old = [plain_log_probs(model, g.prompt, a) + 1.2 * torch.randn(len(a)) for g in groups for a in g.answers]
        advantages, examples = torch.randn(len(old)), []
        for number, group in enumerate(groups):
            own = slice(2 * number, 2 * number + 2)
            given = dict.fromkeys(
                ("old_log_probs", "sampled_log_probs", "reference_log_probs"), torch.cat(old[own]).numpy()
            )
            examples.append(
                TrainingExample(
                    group, given | {"advantages": np.repeat(advantages[own].numpy(), [len(a) for a in group.answers])}
                )
            )
        objective = PolicyGradient(rl_function(None, ppo, "loss"), ppo, sum(map(len, old)), len(old))
        return LossTask(objective, examples), trl_loss(name, tmp_path / "trl", model, old, advantages)

    remote = workers.load(save_model(tmp_path / "model"), ranks=ranks, micro_batch_tokens=micro_batch_tokens)
    assert_gradients_match(remote, tiny_model(), algorithm, [GROUPS], tolerance=1e-5)


def trl_kto_loss(folder, model, reference, groups, labels):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = KTOConfig(str(folder), beta=0.3, desirable_weight=1.5, undesirable_weight=0.7, **options)
    data = Dataset.from_list([{"prompt": "a", "completion": "b", "label": label} for label in (True, False)])
    trainer = KTOTrainer(model, reference, config, train_dataset=data, processing_class=tiny_tokenizer())
    rows = [
        {
            "prompt_ids": g.prompt,
            "completion_ids": g.answers[0],
            "KL_completion_ids": groups[i - 1].answers[0],
            "label": x,
        }
        for i, (g, x) in enumerate(zip(groups, labels, strict=True))
    ]
    loss = trainer._compute_loss(model.eval(), trainer.data_collator(rows), return_outputs=False)
    assert trainer._metrics["eval"]["kl"][0] > 0.01
    return loss


@pytest.mark.parametrize(("ranks", "micro_batch_tokens"), [(1, 1000), (2, 12)])
def test_ktos_loss_and_its_gradient_are_trls(workers, tmp_path, ranks, micro_batch_tokens):
    dpo, labels = DpoSettings(loss="kto", beta=0.3, good_weight=1.5, bad_weight=0.7), [True, False, False, True, True]
    remote = workers.load(save_model(tmp_path / "model"), ranks=ranks, micro_batch_tokens=micro_batch_tokens)
    reference = tiny_model()
    with torch.no_grad():  # a worse model, so that the KL is above 0
        reference.get_output_embeddings().weight.mul_(5)

    def by_reference(groups):
        return np.array([[plain_log_probs(reference, g.prompt, g.answers[0]).sum().item()] for g in groups], np.float32)

    def algorithm(model, groups):
        records = [SimpleNamespace(group=group, fields={IS_GOOD: x}) for group, x in zip(groups, labels, strict=True)]
        by_policy = functools.partial(summed_log_probs, remote)
        task = unpaired_task(preference_loss(None, dpo)[0], dpo, records, by_policy, by_reference, 64)
        return task, trl_kto_loss(tmp_path / "trl", model, reference, groups, labels)

    groups = random_groups((3, 4), (2, 9), (5, 2), (1, 7), (4, 3))
    assert_gradients_match(remote, tiny_model(), algorithm, [groups], tolerance=1e-5)
