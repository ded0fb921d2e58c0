"""The RL loop. Every algorithm runs through it: PPO, GRPO and its successors, and on-policy distillation.

A step syncs the policy's weights to the sampler, samples answers, scores them, learns from them and saves. Some steps
are followed by a validation. This code runs in the driver, and the models run in Ray workers that it calls.

The loop does not know which algorithm it runs. An algorithm is a loss and an advantage function in `algorithms/`,
which `learner.py` calls. Sampling ahead of learning, and replacing prompts, are in `rollout_source.py`.
"""

from ..datasets.render.renderer import Renderer, load_tokenizer
from ..stage_inputs.context import Context
from ..storage.samples import TRAINING
from .checkpointing import TrainerCheckpoints
from .experience_builder import ExperienceBuilder
from .extending import starting_points
from .learner import Learner
from .progress import Progress
from .rollout_source import RolloutSource
from .scoring import training_rewards
from .state import TrainerState
from .validation import Validation
from .wait_clock import WaitClock
from .weight_sync import WeightSync


class Trainer:
    """Trains the policy for `ppo.steps` steps. Making one starts the workers."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.ppo = context.params.ppo
        self.start_folder = context.root / context.locations.start.name
        self.renderer = Renderer(load_tokenizer(self.start_folder))

        # These check their input, so they come before the workers, which are slow to start.
        scorers = training_rewards(context, self.renderer)
        self.validation = Validation(context, self.renderer, scorers)
        context.checkpoints.others += starting_points(context)

        #: The driver's handle on each model, by name: `policy`, `sampler`, and any others that the algorithm needs.
        self.models = context.start(**scorers.specs)
        waits = WaitClock()
        self.weight_sync = WeightSync(context, self.models, waits)
        self.rollout_source = RolloutSource(context, self.models, self.renderer, scorers, self.weight_sync, waits)
        self.experience_builder = ExperienceBuilder(context, self.models, self.renderer, scorers)
        self.learner = Learner(context, self.models)
        self.progress = Progress(context, self.models, waits)
        self.checkpoints = TrainerCheckpoints(context, self.models, self.rollout_source.in_flight, self.validation)

    def train(self) -> TrainerState:
        """Run all the steps that no checkpoint has yet, and return the state after the last one."""
        state = self.checkpoints.restore()
        self.context.report.phase("training", self.ppo.steps, "steps", state.steps_done)
        self.validate(state)

        for step in range(state.steps_done, self.ppo.steps):
            self.take_step(step, state)
            self.validate(state)

        self.checkpoints.offer_final(state)
        return state

    def take_step(self, step: int, state: TrainerState) -> None:
        """Take one step. The first is step 0, which the metrics call step 1."""
        self.progress.begin_step()

        # Sync. The sampler finishes what it was writing with older weights, and then gets the policy's.
        self.rollout_source.finish_earlier_batches()
        self.weight_sync.send(step)

        # Sample. The sampler answers each of the step's prompts `ppo.samples_per_prompt` times.
        batch = self.rollout_source.sample(step)

        # Score. Each answer gets its reward, and each token its log-probs and, with a critic, its value.
        rollouts = self.rollout_source.score(batch)
        experience = self.experience_builder.build(step, rollouts, state)
        self.weight_sync.check(experience)
        self.checkpoints.log_answers(TRAINING, step + 1, experience.answers)

        # The weights change inside this block, so a request to stop waits for its end.
        with self.context.checkpoints.taking_step():
            # Learn. Rewards become advantages, and the optimisers update the policy and any critic.
            update_metrics = self.learner.learn(step, experience, state)
            sampler_gap = self.weight_sync.measured_gap(update_metrics)
            metrics = self.progress.step_metrics(step, rollouts, experience, sampler_gap, update_metrics)
            self.learner.end_step(metrics, state)
            self.progress.record(metrics, experience, state)

            # Save. A checkpoint is written in the background if one is due. A stop saves the last step offered.
            self.checkpoints.offer(state)

    def validate(self, state: TrainerState) -> None:
        """Score the policy on held-out prompts if a validation is due, and keep its weights if they are the best."""
        if not self.validation.is_due(state):
            return
        result = self.validation.run(self.models, state.steps_done)
        self.checkpoints.keep_validation(result, state)
        self.progress.record_validation(result, state)
