"""Seeded random answers that branch, and each of their branches run alone by plain `transformers`."""

import itertools
import random

import torch

from rlhf_core.trajectories import Branch, Group


def random_tree(chance, prompt_length, branch_count, longest_run):
    """Return an answer's tokens, mask and branches. The trunk may be empty, and the last token is trained."""
    tokens, mask, branches = [], [], []
    for number in range(branch_count + 1):
        start = prompt_length + len(tokens)
        length = chance.randint(1, longest_run)
        if number == 0 and branch_count:
            length = chance.choice([0, length])
        run_mask = [chance.random() < 0.7 for _ in range(length)]
        if number > 0:
            parent = chance.choice([-1, start - 1, chance.randrange(prompt_length), *chance.choices(range(start), k=3)])
            branches.append(Branch(start, parent))
            if parent < 0:
                run_mask.insert(0, False)
        tokens += [chance.randrange(250) for _ in run_mask]
        mask += run_mask
    mask[-1] = True
    return tokens, mask, branches


def random_forest(*shapes, seed=0, shared=0, longest_run=12):
    """Each shape is a prompt's length followed by each answer's number of branches."""
    chance = random.Random(seed)
    common = [chance.randrange(250) for _ in range(shared)]
    groups = []
    for length, *branch_counts in shapes:
        prompt = common + [chance.randrange(250) for _ in range(length)]
        trees = [random_tree(chance, len(prompt), count, longest_run) for count in branch_counts]
        groups.append(Group(prompt, *map(list, zip(*trees, strict=True))))
    return groups


def retries(context, count, length):
    """Return a group whose one answer is `count` tries at a turn after the same long context."""
    chance = random.Random(0)
    tokens = [chance.randrange(250) for _ in range(context + count * length)]
    branches = [Branch(context + number * length, context - 1) for number in range(1, count)]
    return Group(tokens[:context], [tokens[context:]], [[True] * (count * length)], [branches])


def path_to(token, branches):
    parent_of = dict(branches)
    path = []
    while token >= 0:
        path.append(token)
        token = parent_of.get(token, token - 1)
    return path[::-1]


def each_branch_alone(group, answer, read):
    """Run each branch with its context. `read(ids)` gives a row for each token. Returns the trained tokens' ids, and
    the rows of the tokens that they follow."""
    tokens = [*group.prompt, *map(int, group.answers[answer])]
    is_trained = [False] * len(group.prompt) + list(group.trained[answer])
    branches = group.branches_of(answer)
    starts = [0, *(branch.start for branch in branches), len(tokens)]
    targets, rows = [], []
    for start, stop in itertools.pairwise(starts):
        path = path_to(stop - 1, branches)
        outputs = read(torch.tensor([[tokens[token] for token in path]]))
        for position, token in enumerate(path):
            if token >= start and is_trained[token]:
                targets.append(tokens[token])
                rows.append(outputs[position - 1])
    return targets, torch.stack(rows)


def tree_log_probs(model, groups, temperature=1.0):
    log_probs = []
    for group in groups:
        for answer in range(len(group.answers)):
            targets, logits = each_branch_alone(group, answer, lambda ids: model(ids).logits[0].float())
            log_probs.append((logits / temperature).log_softmax(-1)[range(len(targets)), targets])
    return torch.cat(log_probs)


def tree_values(model, groups):
    def values(ids):
        return model.score(model.base_model(ids).last_hidden_state)[0, :, 0]

    answers = [(group, answer) for group in groups for answer in range(len(group.answers))]
    return torch.cat([each_branch_alone(group, answer, values)[1] for group, answer in answers])
