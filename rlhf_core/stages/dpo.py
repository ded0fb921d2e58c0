"""Direct preference optimisation and its relatives, on sampled pairs or on the user's own."""

import numpy as np

from ..algorithms.objectives import Preference
from ..algorithms.selection import preference_loss
from ..config.params import OWN_PAIRS
from ..datasets.chat import Renderer, load_tokenizer
from ..datasets.prepared import PreparedSplit
from ..modeling.groups import Group
from ..workers.specs import Example, Task
from .context import Context
from .fitting import fit, summary
from .publishing import publish_policy


def _chosen(group: Group) -> Group:
    return Group(group.prompt, group.answers[:1], group.trained and group.trained[:1])


def run(context: Context) -> None:
    settings, parent = context.params.dpo, context.root / context.round.parent
    own = settings.pairs == OWN_PAIRS
    data = context.training_data("preference") if own else PreparedSplit(context.root / settings.pairs, "train")
    loss, needs = preference_loss(context.root, settings)
    remotes = context.start()
    policy = remotes["policy"]
    reference = remotes.get("reference", policy)

    def task(groups: list[Group]) -> Task:
        chosen = [_chosen(group) for group in groups]
        examples = [Example(group) for group in (chosen if needs.chosen_only else groups)]
        if needs.reference:
            context.report.emit("activity", name="scoring")
            scored = reference.infer([example.group for example in examples], without_adapters=reference is policy)
            for example, answers in zip(examples, scored.result(), strict=True):
                example.given["reference"] = np.array([answer.tokens.sum() for answer in answers])
            context.report.emit("activity", name="learning")
        chosen_tokens = sum(group.trained_tokens for group in chosen)
        return Task(Preference(loss, needs, settings, len(groups), chosen_tokens), examples)

    history = fit(context, policy, settings, data, task)
    publish_policy(context, policy, "models/dpo", parent, Renderer(load_tokenizer(parent)))
    context.write_results({**summary(history), "pairs": len(data)}, history)
