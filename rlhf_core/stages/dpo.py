"""Direct preference optimisation and its relatives, on sampled pairs or on the user's own."""

import numpy as np

from ..config.params import OWN_PAIRS
from ..datasets.chat import Renderer, load_tokenizer
from ..datasets.prepared import PreparedSplit
from ..modeling.groups import Group
from ..modeling.objectives import Preference
from ..workers.specs import Example, Task
from .context import SFT_MODEL, Context
from .fitting import fit, summary
from .publishing import publish_policy
from .sft import imitation


def _chosen(group: Group) -> Group:
    return Group(group.prompt, group.answers[:1], group.trained and group.trained[:1])


def run(context: Context) -> None:
    settings, parent = context.params.dpo, context.root / context.round.parent
    own = settings.pairs == OWN_PAIRS
    data = context.training_data("preference") if own else PreparedSplit(context.root / settings.pairs, "train")
    reference = parent if context.params.rounds.reference == "previous" else context.root / SFT_MODEL
    needs_reference = settings.loss in ("dpo", "ipo")
    # With its adapters off, a LoRA policy is exactly the model that it started from.
    is_own_reference = bool(settings.lora.rank) and reference == parent
    specs = {"policy": context.model("policy", parent, "policy", settings)}
    if needs_reference and not is_own_reference:
        specs["reference"] = context.model("reference", reference, "policy")
    remotes = context.start(specs)
    policy = remotes["policy"]

    def task(groups: list[Group]) -> Task:
        if settings.loss == "best_of_n":
            return imitation([_chosen(group) for group in groups])
        examples = [Example(group) for group in groups]
        if needs_reference:
            context.report.emit("activity", name="scoring")
            outputs = remotes.get("reference", policy).infer(groups, without_adapters=is_own_reference).result()
            sums = (np.array([answer.tokens.sum() for answer in pair]) for pair in outputs)
            examples = [Example(group, {"reference": pair}) for group, pair in zip(groups, sums, strict=True)]
            context.report.emit("activity", name="learning")
        chosen_tokens = sum(_chosen(group).trained_tokens for group in groups)
        return Task(Preference(settings, len(groups), chosen_tokens), examples)

    history = fit(context, policy, settings, data, task)
    publish_policy(context, policy, "models/dpo", parent, Renderer(load_tokenizer(parent)))
    context.write_results({**summary(history), "pairs": len(data)}, history)
