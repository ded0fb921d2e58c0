"""What reads an agent's episode outside the models: groups, rewards, stored pairs, and pairs for people."""

import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizer_kit import tiny_tokenizer
from tree_kit import path_to, random_forest

from rlhf_core.datasets.prepared import BATCH_ROWS, PreparedRow, PreparedSplit, write_prepared
from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.rewards.totals import Reward
from rlhf_core.rl.generation import as_groups
from rlhf_core.rl.metrics import describe
from rlhf_core.rl.reward_inputs import reward_inputs, scorables
from rlhf_core.rounds import human_review
from rlhf_core.stages import rollout, sample_pairs
from rlhf_core.training.kto import Halves, mismatched
from rlhf_core.trajectories import Branch, Group, Trajectory, Transcript
from rlhf_core.trees import Tree
from rlhf_core.workers.partitioning import partition
from rlhf_core.workers.sampler import with_text

RENDERER = Renderer(tiny_tokenizer())


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


RECORD = PreparedRow(Group([1, 2], []), [user("Task")], [], None, {})


def summarising(summary, answer):
    """An episode that writes a summary, starts a fresh context from it, and tries its last turn twice."""
    transcript = Transcript([user(summary), assistant(answer)], opening=1, turns=3, ending="done", reward=1.0)
    transcript.is_agent = True
    transcript.other_conversations = [[user("Task"), assistant(summary)], [user(summary), assistant("no")]]
    (ids,) = RENDERER.encoder.plain([answer])
    tokens = [10, 11, 20, 21, 22, 30, *ids]
    trained = [True, True, False, False, False, True, *[True] * len(ids)]
    log_probs = -np.arange(sum(trained))
    branches = [Branch(4, -1), Branch(8, 6)]
    return with_text(
        Trajectory.of(tokens, log_probs, trained, prompt=[1, 2], transcript=transcript, branches=branches), RENDERER
    )


def contexts(tokens, trained, branches):
    """Each trained token, after all that it attends to."""
    ends = np.flatnonzero(trained) + len(tokens) - len(trained)
    return [[int(tokens[token]) for token in path_to(end, branches)] for end in ends]


def contexts_in(group, answer):
    return contexts([*group.prompt, *group.answers[answer]], group.trained[answer], group.branches_of(answer))


@pytest.mark.parametrize("seed", range(20))
def test_a_trees_paths_and_leaves_are_those_of_a_walk_from_token_to_token(seed):
    (group,) = random_forest((4, seed % 7), seed=seed)
    tree = Tree(group.tokens, group.branches[0])
    paths = [path_to(token, group.branches[0]) for token in range(group.tokens)]
    assert [tree.path(token).tolist() for token in range(group.tokens)] == paths
    assert tree.parents().tolist() == [[-1, *path][-2] for path in paths]
    assert tree.leaves() == sorted(set(range(group.tokens)) - {token for path in paths for token in path[:-1]})


def test_the_last_conversation_has_its_own_tokens_and_log_probs():
    episode = Trajectory.of(
        [3, 4, 5, 6, 7, 8], [-3, -4, -6, -8], [True, True, False, True, False, True], prompt=[1, 2], version=4
    )
    assert episode.last_conversation() is episode
    last = replace(episode, branches=[Branch(3, 1), Branch(6, 4)]).last_conversation()
    assert (last.prompt, last.tokens.tolist(), last.log_probs.tolist()) == ([1, 2], [4, 5, 7, 8], [-4, -8])
    assert (last.mask.tolist(), last.branches, last.version) == ([True, False, False, True], (), 4)


@pytest.mark.parametrize("other_prompt", [[1, 2], [1, 7], [1, 2, 3], [9, 2], [9]])
def test_a_group_keeps_each_tokens_context_however_its_episodes_begin(other_prompt):
    one = summarising("a", "yes")
    shift = len(other_prompt) - 2
    other = replace(one, prompt=other_prompt, branches=[branch.shifted(shift) for branch in one.branches])
    plain = Trajectory.of([5, 6], [0, 0], prompt=other_prompt)
    episodes = [one, other, plain]
    (group,) = as_groups([RECORD], [episodes])
    for answer, episode in enumerate(episodes):
        assert contexts_in(group, answer) == contexts(
            [*episode.prompt, *episode.tokens], episode.mask, episode.branches
        )


def test_answers_that_do_not_branch_make_a_group_without_branches():
    (group,) = as_groups([RECORD], [[Trajectory.of([5], [0]), Trajectory.of([6, 7], [0], [False, True])]])
    assert group.branches is None


def test_rewards_read_only_the_last_conversation():
    episode = summarising("a", "yes")
    (scorable,) = scorables([RECORD], [[episode]])
    assert scorable.group.prompt == [20, 21, 22]
    assert RENDERER.decode(scorable.group.answers[0].tolist()) == "yes"
    (given,) = reward_inputs([scorable], RENDERER, (0, 1))
    assert (given.messages, scorable.question) == (episode.transcript.messages, "Task")


def test_a_rounds_pair_keeps_its_branches_through_a_checkpoint_and_the_stored_rows(tmp_path):
    episodes = [summarising("a", "worse"), summarising("b", "yes")]
    entry = rollout._best_and_worst(RECORD, episodes, np.ma.masked_invalid([0.0, 1.0]))
    pair = rollout._as_pair(RECORD, json.loads(json.dumps(entry)), RENDERER)
    plain = replace(RECORD, group=Group([1], [[2], [3]]))
    write_prepared(tmp_path, [pair, *[plain] * BATCH_ROWS, pair], [plain])

    stored = PreparedSplit(tmp_path, "train")
    assert stored.take([0, 1, BATCH_ROWS + 1]) == [pair, plain, pair]
    assert (pair.prompt, pair.answers) == (RECORD.prompt, [[assistant("yes")], [assistant("worse")]])
    for half, episode in zip(Halves(stored).take([0, 1]), reversed(episodes), strict=True):
        assert contexts_in(half.group, 0) == contexts([1, 2, *episode.tokens], episode.mask, episode.branches)


def test_only_rows_with_branches_need_the_newer_format(tmp_path):
    def write(group):
        write_prepared(tmp_path, [replace(RECORD, group=group)])
        assert PreparedSplit(tmp_path, "train").take([0])[0].group == group
        return json.loads((tmp_path / "manifest.json").read_text())["format"], (tmp_path / "branches.npy").exists()

    assert write(Group([1], [[2], [3, 4]], None, [[], [Branch(2, 0)]])) == (2, True)
    assert write(Group([1], [[2], [3, 4]])) == (1, False)


def test_kto_moves_a_tree_to_another_prompt_and_cuts_it():
    branches = [Branch(4, 2), Branch(5, 1), Branch(6, 3), Branch(7, -1)]
    tree = Group([1, 2, 3], [[4, 5, 6, 7, 8, 9]], [[True, True, True, True, False, True]], [branches])
    short = Group([50], [[51]])
    long = Group([60, 61, 62, 63], [[64]])
    assert contexts_in(mismatched([tree, short], 99)[1], 0) == [[50, 4], [50, 5], [50, 6], [50, 4, 7], [8, 9]]
    cut = mismatched([tree, long], 7)[1]
    assert contexts_in(cut, 0) == [[60, 61, 62, 63, 4], [60, 61, 62, 63, 5], [60, 61, 6]]
    assert cut.longest_sequence == 5


@pytest.mark.parametrize("packed, pieces", [(True, 1), (False, 3)])
def test_a_padded_group_is_cut_by_its_leaves_and_an_episode_stays_whole(packed, pieces):
    group = Group([0] * 10, [[1] * 4] * 3, None, [[Branch(11, 9), Branch(12, 9), Branch(13, 9)]] * 3)
    (shard,) = partition([group], ranks=1, budget=50, packed=packed)
    assert len(shard) == pieces
    assert [branches for piece in shard for branches in piece.of([group]).branches] == group.branches


@pytest.mark.parametrize("summary, prompt", [("b", "Task"), ("a", "a")])
def test_people_compare_last_turns_after_the_rows_prompt_if_the_summaries_differ(summary, prompt):
    episodes = [summarising("a", "yes"), summarising(summary, "maybe")]
    rows = [describe(episode, Reward(1.0, {}), RENDERER) for episode in episodes]
    turns = [[assistant("yes")], [assistant("maybe")]]

    candidates = sample_pairs._candidates(RECORD, episodes, rows)
    assert [(each.prompt, each.answer) for each in candidates] == [([user(prompt)], each) for each in turns]
    question = human_review._question(RECORD, *rows, "model")
    assert (question.prompt, question.turns()) == ([user(prompt)], turns)
