"""The RL loop of every algorithm: sample, score, estimate advantages, learn."""

import time
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..algorithms.advantages import Moments, adapted_kl_coef, overlong, token_rewards
from ..algorithms.rl_objectives import estimate_advantages
from ..algorithms.selection import rl_function
from ..datasets.chat import Renderer, load_tokenizer
from ..diagnostics.training import policy_warnings, require_finite
from ..rewards.totals import with_neutral_scores
from ..runtime import stops
from .context import Context
from .drawing import Drawing, differ
from .experience import Experience, padded, per_token
from .publishing import publish_policy
from .sampling import as_groups, prove_sync, require_small_gap
from .scoring import training_rewards
from .sources import SFT_MODEL
from .updates import CriticUpdates, PolicyUpdates

OUTPUT = "models/ppo"


@dataclass
class State:
    """What the driver carries from step to step. Random numbers and data order come from the step's number."""

    kl_coef: float
    moments: list[Any] = field(default_factory=list)
    history: list[dict[str, float]] = field(default_factory=list)


class Trainer:
    def __init__(self, context: Context) -> None:
        self.context, self.ppo, self.seed = context, context.params.ppo, context.params.seed
        self.renderer = Renderer(load_tokenizer(context.root / SFT_MODEL))
        self.advantage = rl_function(context.root, self.ppo, "advantage")
        self.rewards = training_rewards(context, self.renderer)
        self.remotes = context.start(**self.rewards.specs)
        self.policy = self.remotes["policy"]
        self.draw = Drawing(context, self.remotes, self.renderer, self.rewards)
        self.policy_updates = PolicyUpdates(context, self.policy)
        critic = self.remotes.get("critic")
        self.critic_updates = CriticUpdates(context, critic, self.policy) if critic else None
        self.state = State(self.ppo.first_kl_coef)
        self.warned: set[str] = set()

    def shaped(self, scores: Tensor, finished: Tensor, lengths: Tensor) -> Tensor:
        if self.ppo.normalise_reward:
            moments = Moments(*self.state.moments).including(scores)
            self.state.moments = [moments.count, moments.mean, moments.variance]
            scores = moments.standardise(scores)
        if self.ppo.reward_clip:
            share = float((scores.abs() > self.ppo.reward_clip).float().mean())
            if share > 0.5 and not self.state.history:
                self.context.report.warn(
                    f"{share:.0%} of the rewards lie beyond ppo.reward_clip ({self.ppo.reward_clip:g}), and so count "
                    "as equal. Raise it, lower the reward's weight, or set ppo.normalise_reward."
                )
            scores = scores.clamp(-self.ppo.reward_clip, self.ppo.reward_clip)
        too_long = overlong(lengths, self.ppo.max_new_tokens, self.ppo.part("overlong_share"))
        return scores - self.ppo.missing_eos_penalty * ~finished - self.ppo.overlong_penalty * too_long

    def collect(self, step: int) -> tuple[Experience, dict[str, float]]:
        """Sample and score the step's answers. Returns them, and their statistics."""
        ppo = self.ppo
        drawn = self.draw(step)
        records, samples = drawn.records, drawn.samples
        groups = as_groups(records, samples)
        answers = [sample for group in samples for sample in group]
        lengths = torch.tensor([len(answer.tokens) for answer in answers])
        finished = torch.tensor([answer.tokens[-1] in self.renderer.stop_ids for answer in answers])

        self.context.report.emit("activity", name="scoring")
        by_policy = self.policy_updates.old_log_probs(step, groups)
        by_critic = self.critic_updates.values(step, groups) if self.critic_updates else None
        reference = self.remotes.get("reference", self.policy)
        by_reference = reference.infer(groups, ppo.temperature, without_adapters=reference is self.policy)
        given = (
            self.rewards.score(self.remotes, records, groups, step).result() if drawn.scores is None else drawn.scores
        )
        scores = torch.tensor(with_neutral_scores(given, ppo.samples), dtype=torch.float32)

        # Without the policy's pass, the sampler's log-probs stand in, and the update reports the true figures.
        gap = prove_sync(self.context, samples, by_policy.result()) if by_policy else 0.0
        sampled_log_probs = padded([answer.log_probs for answer in answers])
        old_log_probs = per_token(by_policy.result()) if by_policy else sampled_log_probs
        reference_log_probs = per_token(by_reference.result())
        kl = old_log_probs - reference_log_probs
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        rewards = self.shaped(scores, finished, lengths)
        experience = Experience(
            groups=groups,
            mask=mask,
            sampled_log_probs=sampled_log_probs,
            old_log_probs=old_log_probs,
            reference_log_probs=reference_log_probs,
            rewards=rewards,
            token_rewards=token_rewards(rewards, kl, mask, self.state.kl_coef),
            values=by_critic.result() if by_critic else None,
        )
        unbiased = given if drawn.first_scores is None else drawn.first_scores
        return experience, {
            "reward": float(with_neutral_scores(unbiased, ppo.samples).mean()),
            **({"equal_groups": float(1 - differ(unbiased, ppo.samples).mean())} if ppo.samples > 1 else {}),
            **({"batches": drawn.batches} if ppo.part("max_resamples") else {}),
            "kl": float(kl.sum(1).mean()),
            "kl_coef": self.state.kl_coef,
            "length": float(lengths.float().mean()),
            "finished": float(finished.float().mean()),
            "entropy": float(-old_log_probs.sum() / lengths.sum()),
            "sampler_gap": gap,
            **({"unscored": unscored} if (unscored := int(np.isnan(given).sum())) else {}),
        }

    def learn(self, step: int, experience: Experience) -> dict[str, float]:
        """Update the critic and the policy. Returns the means of their statistics."""
        self.context.report.emit("activity", name="learning")
        values, updates = self.critic_updates.start(step, experience) if self.critic_updates else (None, [])
        advantages = estimate_advantages(
            self.advantage, self.ppo, experience.rewards, experience.token_rewards, experience.mask, values
        )
        if step == 0 and not advantages.any():
            self.context.report.warn(
                "Every advantage is 0, so the reward teaches nothing. Check that the rewards differ and, if the "
                f"advantage compares a prompt's answers, ppo.samples_per_prompt ({self.ppo.samples})."
            )
        # The KL penalty is in `token_rewards`. Where the advantage does not read those, it goes into the loss.
        kl_coef = 0.0 if self.advantage.takes("token_rewards") else self.state.kl_coef
        updates += self.policy_updates.start(step, experience, advantages, kl_coef)
        results = [update.result() for update in updates]
        names = dict.fromkeys(name for result in results for name in result)
        means = {name: float(np.mean([result[name] for result in results if name in result])) for name in names}
        return {**means, "skipped": sum(result["skipped"] for result in results)}

    def end_step(self, row: dict[str, float], began: float) -> None:
        """Check a step's statistics, update what follows from them, and report them."""
        context, ppo = self.context, self.ppo
        require_finite(int(row["step"]), row, context.precision)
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
            if kind not in self.warned:
                self.warned.add(kind)
                context.report.warn(warning)

    def train(self) -> None:
        context, ppo = self.context, self.ppo
        learners = {name: remote for name, remote in self.remotes.items() if name in ("policy", "critic")}
        done, saved = context.checkpoints.restore(learners)
        self.state = State(**saved) if saved else self.state
        context.report.phase("training", ppo.steps, "steps", done)
        for step in range(done, ppo.steps):
            began = time.monotonic()
            experience, row = self.collect(step)
            with stops.deferred():
                self.end_step({"step": step + 1, **row, **self.learn(step, experience)}, began)
                context.checkpoints.offer(step + 1, asdict(self.state), learners, is_last=step + 1 == ppo.steps)


def run(context: Context) -> None:
    if not context.uses:
        context.report.note("Skipped: there is no reward to optimise.")
        context.write_record(OUTPUT, skipped=True)
        context.write_results({"skipped": True}, [])
        return
    trainer, sft = Trainer(context), context.root / SFT_MODEL
    trainer.train()
    publish_policy(context, trainer.policy, OUTPUT, sft, trainer.renderer)
    if context.params.ppo.ema_decay:
        context.checkpoints.start_saving()  # the average takes the weights' place, so a stop could not save them later
        publish_policy(context, trainer.policy, f"{OUTPUT}/ema", sft, trainer.renderer, averaged=True)
    history = trainer.state.history
    last = {name: history[-1][name] for name in ("reward", "kl", "length")}
    skipped, unscored = (sum(row.get(name, 0) for row in history) for name in ("skipped", "unscored"))
    context.write_results({"steps": len(history), "skipped_steps": skipped, "unscored": unscored, **last}, history)
