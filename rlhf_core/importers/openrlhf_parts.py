"""OpenRLHF's flags for GRPO's successors, for sampling ahead and for validation."""

from .draft import Draft
from .flags import Value, to_number
from .shell_words import open_names


def put_loss_parts(draft: Draft, estimator: Value[str]) -> None:
    flags = draft.flags
    loss = flags.word("policy_loss_type", default="ppo")
    if loss.value == "gspo" and estimator.value == "group_norm":
        draft.put("ppo.algorithm", loss.gives("gspo", estimator))
    elif loss.value == "ppo":
        draft.accept(loss)
    else:
        draft.drop(loss, "GSPO's loss goes with the estimator group_norm")
    if draft.settings["ppo.algorithm"].value in ("gspo", "dr_grpo"):  # there, each part is a flag of its own
        for side in ("low", "high"):
            draft.put(f"ppo.clip_{side}", draft.settings["ppo.clip"])
    bounds = flags.items("eps_clip_low_high")
    if bounds and not open_names("".join(bounds.value)):
        draft.put("ppo.clip_low", bounds.gives(to_number(bounds.value[0], bounds)))
        draft.put("ppo.clip_high", bounds.gives(to_number(bounds.value[-1], bounds)))
    if bonus := flags.number("entropy_loss_coef", default=0):
        draft.put("ppo.entropy_coef", bonus)
    else:
        draft.accept(bonus)
    if (filtering := flags.switch("dynamic_filtering")) and draft.settings["ppo.samples_per_prompt"].value > 1:
        draft.put("ppo.max_resamples", filtering.gives(3))
        draft.note("Groups with equal rewards are replaced from at most 3 more batches: see ppo.max_resamples.")
    if ahead := flags.switch("async_train"):
        draft.put("ppo.max_staleness", ahead.gives(1))
    if (every := flags.integer("eval_steps", default=-1)).value > 0:
        draft.put("ppo.validate_every", every)
