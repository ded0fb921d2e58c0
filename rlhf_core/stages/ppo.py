"""PPO, and its relatives without a critic: GRPO, RLOO and REINFORCE++."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..datasets.chat import Renderer, load_tokenizer
from ..diagnostics.training import policy_warnings, require_finite
from ..modeling.advantages import Moments, adapted_kl_coef, estimate_advantages, token_rewards
from ..modeling.groups import Sampling
from ..modeling.losses import importance_weights
from ..modeling.objectives import (
    LanguageModelling,
    Objective,
    OnlyUpdate,
    OnlyValueUpdate,
    PolicyGradient,
    ValueRegression,
)
from ..modeling.schedule import rate_factor
from ..workers.remote import Spec
from ..workers.specs import Example, Task
from .context import SFT_MODEL, Context
from .experience import Experience, padded, per_token
from .fitting import endless_slice, shuffled
from .publishing import publish_policy
from .sampling import as_groups, prove_sync, requests_for, require_small_gap
from .scoring import Scorers, training_rewards

OUTPUT = "models/ppo"
#: Keep this stage's random numbers apart from the others', and from each other.
PROMPTS, MINIBATCHES, PRETRAINING = 2, 3, 4


@dataclass
class State:
    """What the driver carries from step to step. Random numbers and data order come from the step's number."""

    kl_coef: float
    moments: list[Any] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)


def _specs(context: Context, rewards: Scorers) -> dict[str, Spec]:
    ppo, sft = context.params.ppo, context.root / SFT_MODEL
    specs: dict[str, Spec] = {
        "policy": context.model("policy", sft, "policy", ppo, ema_decay=ppo.ema_decay),
        "sampler": context.sampler(sft, ppo.max_new_tokens),
        **rewards.specs,
    }
    if not ppo.lora.rank:  # otherwise the policy with its adapters off is the reference
        specs["reference"] = context.model("reference", sft, "policy")
    if ppo.algorithm == "ppo":
        # The critic reads the policy's tokens, so it can start from the reward model only if that reads them too.
        model = rewards.models["reward"][0] if "reward" in rewards.models else None
        start = model.folder if model and model.shares_tokens else sft
        specs["critic"] = context.model("critic", start, "scorer", ppo, new_head=start == sft)
    return specs


class Trainer:
    def __init__(self, context: Context) -> None:
        self.context, self.ppo, self.seed = context, context.params.ppo, context.params.seed
        self.prompts = context.training_data("prompts")
        self.pretraining = context.training_data("pretrain") if self.ppo.ptx_coef else None
        self.renderer = Renderer(load_tokenizer(context.root / SFT_MODEL))
        self.rewards = training_rewards(context, self.renderer)
        self.remotes = context.start(_specs(context, self.rewards))
        self.policy, self.sampler = self.remotes["policy"], self.remotes["sampler"]
        self.critic = self.remotes.get("critic")
        self.state = State(self.ppo.kl_coef)

    def shaped(self, scores: Tensor, finished: Tensor) -> Tensor:
        if self.ppo.normalise_reward:
            moments = Moments(*self.state.moments).including(scores)
            self.state.moments = [moments.count, moments.mean, moments.variance]
            scores = moments.standardise(scores)
        if self.ppo.reward_clip:
            scores = scores.clamp(-self.ppo.reward_clip, self.ppo.reward_clip)
        return scores - self.ppo.missing_eos_penalty * ~finished

    def updates_once(self, step: int) -> bool:
        return self.ppo.epochs == self.ppo.minibatches == 1 and step >= self.ppo.critic_warmup_steps

    def critic_reads_as_it_learns(self, step: int) -> bool:
        """The policy's update then has to wait for the critic's, as it does anyway where they share devices."""
        return self.updates_once(step) and self.critic is not None and self.critic.ranks.pool == self.policy.ranks.pool

    def critic_rate(self, step: int) -> float:
        return self.ppo.critic_learning_rate * rate_factor(self.ppo, step, self.ppo.steps)

    def learn_values(self, step: int, experience: Experience, rewards: Tensor) -> Tensor:
        """Make the critic's only update, and return its values from before that."""
        self.context.report.emit("activity", name="learning")
        ppo, experience.values = self.ppo, {"rewards": rewards}
        objective = OnlyValueUpdate(ValueRegression(int(experience.lengths.sum()), ppo.value_clip), ppo.gamma, ppo.lam)
        task = Task(objective, experience.examples(range(len(experience.groups)), "rewards"))
        experience.critic_update, outputs = self.remotes["critic"].step_with_outputs(task, self.critic_rate(step))
        return per_token(outputs)

    def collect(self, step: int) -> tuple[Experience, dict[str, float]]:
        ppo, count = self.ppo, self.ppo.rollout_batch_size // self.ppo.samples
        records = self.prompts.take(endless_slice(len(self.prompts), step * count, count, self.seed, PROMPTS))
        requests = requests_for(records, step * count, ppo.samples, self.seed, PROMPTS)
        self.context.report.emit("activity", name="sampling")
        samples = self.sampler.generate(requests, Sampling(ppo.max_new_tokens, ppo.temperature, self.renderer.stop_ids))
        groups = as_groups(records, samples)

        self.context.report.emit("activity", name="scoring")
        by_policy = None if self.updates_once(step) else self.policy.infer(groups, ppo.temperature)
        by_critic = self.critic.infer(groups) if self.critic and not self.critic_reads_as_it_learns(step) else None
        reference = self.remotes.get("reference", self.policy)
        by_reference = reference.infer(groups, ppo.temperature, without_adapters=reference is self.policy)
        scores = torch.tensor(self.rewards.score(self.remotes, records, groups).result(), dtype=torch.float32)
        # Without the policy's pass, the sampler's log-probs stand in, and the update reports the true figures.
        gap = prove_sync(self.context, samples, by_policy.result()) if by_policy else 0.0

        experience, drawn = Experience(groups), [sample for group in samples for sample in group]
        sampled, reference_log_probs = padded([sample.log_probs for sample in drawn]), per_token(by_reference.result())
        old_log_probs = per_token(by_policy.result()) if by_policy else sampled
        kl = old_log_probs - reference_log_probs
        finished = torch.tensor([sample.tokens[-1] in self.renderer.stop_ids for sample in drawn])
        shaped = self.shaped(scores, finished)
        if self.critic_reads_as_it_learns(step):
            values = self.learn_values(step, experience, token_rewards(shaped, kl, experience.mask, self.state.kl_coef))
        else:
            values = per_token(by_critic.result()) if by_critic else torch.zeros_like(kl)
        advantages, returns = estimate_advantages(ppo, shaped, kl, values, experience.mask, self.state.kl_coef)
        experience.values = {
            "old_log_probs": old_log_probs,
            "reference": reference_log_probs,
            "sampled": sampled,
            "importance": importance_weights(old_log_probs, sampled, ppo.importance_cap),
            "advantages": advantages,
            "old_values": values,
            "returns": returns,
        }
        return experience, {
            "reward": float(scores.mean()),
            "kl": float(kl.sum(1).mean()),
            "kl_coef": self.state.kl_coef,
            "length": float(experience.lengths.float().mean()),
            "finished": float(finished.float().mean()),
            "entropy": float(-old_log_probs.sum() / experience.lengths.sum()),
            "sampler_gap": gap,
        }

    def pretraining_tasks(self, update: int) -> list[Task]:
        if self.pretraining is None:
            return []
        size = self.ppo.ptx_batch_size
        records = self.pretraining.take(
            endless_slice(len(self.pretraining), update * size, size, self.seed, PRETRAINING)
        )
        objective = LanguageModelling(sum(r.group.trained_tokens for r in records), self.ppo.ptx_coef, "ptx_loss")
        return [Task(objective, [Example(record.group) for record in records])]

    def policy_task(self, step: int, experience: Experience, part: list[int], tokens: int) -> Task:
        ppo = self.ppo
        gradient = PolicyGradient(tokens, ppo.clip, self.state.kl_coef if ppo.algorithm == "grpo" else 0.0)
        objective: Objective = gradient
        given = ["old_log_probs", "importance"]
        if self.updates_once(step):
            objective, given = OnlyUpdate(gradient, ppo.importance_cap, ppo.rollout_batch_size), ["sampled"]
        return Task(objective, experience.examples(part, "reference", "advantages", *given), ppo.temperature)

    def learn(self, step: int, experience: Experience) -> dict[str, float]:
        ppo, factor = self.ppo, rate_factor(self.ppo, step, self.ppo.steps)
        self.context.report.emit("activity", name="learning")
        orders = (shuffled(len(experience.groups), self.seed, MINIBATCHES, step, epoch) for epoch in range(ppo.epochs))
        minibatches = [part.tolist() for order in orders for part in np.array_split(order, ppo.minibatches)]
        tokens = [sum(experience.groups[i].trained_tokens for i in part) for part in minibatches]
        results, updates = [experience.critic_update] if experience.critic_update else [], []
        for part, count in zip(minibatches, tokens, strict=True) if self.critic and not results else ():
            task = Task(ValueRegression(count, ppo.value_clip), experience.examples(part, "old_values", "returns"))
            updates.append(self.remotes["critic"].step([task], self.critic_rate(step)))
        for index, part in enumerate(minibatches if step >= ppo.critic_warmup_steps else ()):
            tasks = [
                self.policy_task(step, experience, part, tokens[index]),
                *self.pretraining_tasks(step * len(minibatches) + index),
            ]
            updates.append(self.policy.step(tasks, ppo.learning_rate * factor))
        results += [update.result() for update in updates]
        names = dict.fromkeys(name for result in results for name in result)
        means = {name: float(np.mean([result[name] for result in results if name in result])) for name in names}
        return {**means, "skipped": sum(result["skipped"] for result in results)}

    def train(self) -> None:
        context, ppo = self.context, self.ppo
        learners = {name: remote for name, remote in self.remotes.items() if name in ("policy", "critic")}
        done, saved = context.checkpoints.restore(learners)
        self.state = State(**saved) if saved else self.state
        warned: set[str] = set()
        context.report.phase("training", ppo.steps, "steps", done)
        for step in range(done, ppo.steps):
            began = time.monotonic()
            if step > ppo.critic_warmup_steps:
                context.report.emit("activity", name="syncing weights")
                self.sampler.load_weights(self.policy)
            experience, row = self.collect(step)
            row = {"step": step + 1, **row, **self.learn(step, experience)}
            require_finite(step + 1, row, context.precision)
            require_small_gap(context, row["sampler_gap"])
            if ppo.ema_decay:
                self.policy.update_average()
            if ppo.kl_target:
                self.state.kl_coef = adapted_kl_coef(
                    self.state.kl_coef, row["kl"], ppo.kl_target, ppo.rollout_batch_size, ppo.kl_horizon
                )
            self.state.history.append(row)
            context.report.emit("step", values=row)
            pace = ppo.rollout_batch_size / (time.monotonic() - began)
            context.report.advance(1, {**{name: row[name] for name in ("reward", "kl", "length")}, "answers/s": pace})
            for kind, warning in policy_warnings(self.state.history).items():
                if kind not in warned:
                    warned.add(kind)
                    context.report.warn(warning)
            if step + 1 < ppo.steps:
                context.checkpoints.offer(step + 1, asdict(self.state), learners)


def run(context: Context) -> None:
    if not context.params.has_reward:
        context.report.note("Skipped: there is no reward to optimise.")
        context.write_record(OUTPUT, skipped=True)
        context.write_results({"skipped": True}, [])
        return
    trainer, sft = Trainer(context), context.root / SFT_MODEL
    trainer.train()
    publish_policy(context, trainer.policy, OUTPUT, sft, trainer.renderer)
    if context.params.ppo.ema_decay:
        publish_policy(context, trainer.policy, f"{OUTPUT}/ema", sft, trainer.renderer, averaged=True)
    history = trainer.state.history
    last = {name: history[-1][name] for name in ("reward", "kl", "length")}
    context.write_results({"steps": len(history), "skipped_steps": sum(r["skipped"] for r in history), **last}, history)
