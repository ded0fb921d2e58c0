"""The RL loop. Every algorithm runs through it: PPO, GRPO and its successors, and on-policy distillation.

A step syncs the policy's weights to the sampler, samples answers, scores them, learns from them and saves. Some steps
are followed by a validation. This code runs in the driver, and the models run in Ray workers that it calls.

The loop does not know which algorithm it runs. An algorithm is a loss and an advantage function in `algorithms/`,
which `learner.py` calls. Sampling ahead of learning, and replacing prompts, are in `rollout_source.py`.
Which prompts a step gets is in `prompt_source.py` and `curriculum.py`.

Each step also proves its sync, by comparing the sampler's log-probs with the policy's. The step has three places for
that check, and the first one that has both log-probs makes it.
"""

from ..datasets.render.renderer import Renderer, load_tokenizer
from ..diagnostics.training import require_finite
from ..errors import InputError
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import SFT_MODEL
from ..storage.samples import TRAINING
from .checkpointing import TrainerCheckpoints
from .experience_builder import ExperienceBuilder
from .learner import Learner
from .rollout_source import RolloutSource
from .scoring import training_rewards
from .state import TrainerState
from .step_monitor import StepMonitor
from .validation import Validation
from .wait_clock import WaitClock
from .weight_sync import WeightSync


class Trainer:
    """Trains the policy for `ppo.steps` steps. Making one starts the workers."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.start_folder = context.root / context.locations.start.name
        # The prompts are prepared with the SFT model's chat template, whichever model RL starts from.
        self.renderer = Renderer(load_tokenizer(context.root / SFT_MODEL))

        # These check their input, so they come before the workers, which are slow to start.
        scorers = training_rewards(context, self.renderer)
        if self.ppo.curriculum != "none" and not scorers:
            raise InputError("ppo.curriculum needs a reward, and this run has only a teacher. Set it to none.")
        self.validation = Validation(context, self.renderer, scorers)

        #: The driver's handle on each model, by name: `policy`, `sampler`, and any others that the algorithm needs.
        self.models = context.start(**scorers.specs)
        waits = WaitClock()
        self.weight_sync = WeightSync(context, self.models, waits)
        self.rollout_source = RolloutSource(context, self.models, self.renderer, scorers, self.weight_sync, waits)
        self.experience_builder = ExperienceBuilder(context, self.models, self.renderer, scorers)
        self.learner = Learner(context, self.models)
        self.monitor = StepMonitor(context, self.models, waits)
        self.checkpoints = TrainerCheckpoints(context, self.models, self.rollout_source, self.validation)

    def train(self) -> TrainerState:
        """Run all the steps that no checkpoint has yet, and return the state after the last one."""
        # A checkpoint has the models, their optimisers and any answers sampled ahead. It may be a shorter run's.
        state = self.checkpoints.restore()
        self.context.report.phase("training", self.ppo.steps, "steps", state.steps_done)
        self.validate(state)

        for step in range(state.steps_done, self.ppo.steps):
            self.take_step(step, state)
            self.validate(state)

        self.checkpoints.offer_final(state)  # `stages/ppo.py` saves it as it publishes the model
        return state

    def take_step(self, step: int, state: TrainerState) -> None:
        """Take one step. The first is step 0, which the metrics call step 1."""
        self.monitor.begin_step()

        # Sync. The sampler finishes what it was writing with older weights, and then gets the policy's.
        self.rollout_source.finish_earlier_batches()
        self.weight_sync.send(step)

        # Sample. The sampler answers the step's prompts, and starts on later steps' if `ppo.max_staleness` allows.
        batch = self.rollout_source.sample(step)

        # Score. Each answer gets a reward. DAPO samples again here, to replace prompts whose rewards are all equal.
        rollouts = self.rollout_source.score(batch)
        self.weight_sync.check_probe()

        # The policy, the reference and any critic or teacher read the answers, for log-probs and values.
        experience = self.experience_builder.build(step, rollouts, state)
        self.weight_sync.check_experience(experience)
        metrics = self.monitor.measure(step, rollouts, experience, self.weight_sync.gap)
        self.checkpoints.log_answers(TRAINING, step + 1, experience.answers, rollouts.outcomes.result())

        with self.checkpoints.changing_weights():  # a request to stop waits for the end of this block
            # Learn. Rewards become advantages, and the optimisers update the policy and any critic.
            update_metrics = self.learner.learn(step, experience, state)
            metrics |= update_metrics  # a step's only update also gives the exact KL, entropy and sampler gap
            require_finite(step + 1, metrics, self.context.precision)
            self.weight_sync.check_update(update_metrics)
            self.learner.end_step(metrics, state)
            self.rollout_source.prompt_source.observe(step, rollouts.outcomes.result())
            self.monitor.record(metrics, experience, state)

            # Save. A checkpoint is written in the background if one is due. A stop saves the last step offered.
            self.checkpoints.offer(state)

    def validate(self, state: TrainerState) -> None:
        """If a validation is due, score the policy on held-out prompts, and keep its weights if they are the best."""
        if not self.validation.is_due(state):
            return
        result = self.validation.run(self.models, state)
        self.checkpoints.keep_validation(result, state)
        self.monitor.record_validation(result, state)
