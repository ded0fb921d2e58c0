"""How work is divided: groups among a model's ranks, and requests among a sampler's engines."""

import functools
import itertools
import random
import threading

import numpy as np
import pytest

from rlhf_core.modeling.packing import split_by_budget
from rlhf_core.runtime.threads import run_in_threads
from rlhf_core.trajectories import Group, SamplingRequest
from rlhf_core.workers import device
from rlhf_core.workers.partitioning import partition, regroup
from rlhf_core.workers.remote_sampler import fixed_batches, small_items
from rlhf_core.workers.shared_queue import Engines, SharedQueue
from rlhf_core.workers.specs import TrainingExample


def group(prompt, *answers):
    return Group([0] * prompt, [np.zeros(length, np.int32) for length in answers])


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("seed", range(20))
def test_every_answer_is_dealt_once_and_no_pass_outgrows_the_budget_or_one_answer(seed, packed):
    chance = random.Random(seed)
    ranks, budget = chance.randint(1, 9), chance.choice([1, 40, 150, 10_000])
    groups = [group(chance.randint(1, 30), *chance.choices(range(1, 60), k=chance.randint(1, 16))) for _ in range(4)]
    shards = partition(groups, ranks, budget, packed)
    pieces = list(itertools.chain(*shards))
    lengths = regroup(pieces, [list(map(len, piece.of(groups).answers)) for piece in pieces])
    assert lengths == [list(map(len, each.answers)) for each in groups]
    assert sum(map(bool, shards)) == min(ranks, sum(map(len, lengths)))
    for shard in shards:
        own = [piece.of(groups) for piece in shard]
        for run in split_by_budget(own, budget, packed):
            rows = [len(own[i].prompt) + len(answer) for i in run for answer in own[i].answers]
            tokens = sum(own[i].tokens for i in run) if packed else len(rows) * max(rows)
            assert tokens <= budget or len(rows) == 1
            assert not packed or len({shard[i].index for i in run}) == len(run), "a prompt is in a pass twice"


def test_sixteen_groups_keep_thirty_two_ranks_equally_busy():
    groups = [group(100, *[1000] * 8)] * 16
    for budget in (2000, 100_000):
        loads = {sum(piece.of(groups).tokens for piece in shard) for shard in partition(groups, 32, budget, True)}
        assert len(loads) == 1


def test_pairs_and_groups_that_fit_stay_whole():
    pairs = [group(5, 50, 60)] * 3
    for shards in (partition(pairs, 8, 10, True, whole=True), partition(pairs, 2, 115, True)):
        assert [piece.answers for shard in shards for piece in shard] == [(0, 1)] * 3


def test_a_piece_of_an_example_has_its_own_tokens_values():
    episodes = Group([0], [[1, 1, 1], [2, 2], [3, 3]], [[True, False, True], [True, True], [False, True]])
    piece = TrainingExample(episodes, {"advantages": np.arange(5)}).only(0, 2)
    assert piece.given["advantages"].tolist() == [0, 1, 4]
    assert (piece.group.answers, piece.group.trained) == ([[1, 1, 1], [3, 3]], [[True, False, True], [False, True]])


def answers_in(items):
    return [[(piece.index, place) for piece in item for place in piece.answers] for item in items]


@pytest.mark.parametrize(("prompts", "samples", "engines", "size"), [(1, 16, 4, 128), (9, 16, 2, 6), (50, 1, 3, 8)])
def test_no_batch_is_larger_than_asked_and_every_engine_gets_one(prompts, samples, engines, size):
    requests = [SamplingRequest([1] * 100, list(range(samples)))] * prompts
    for items in (fixed_batches(requests, engines, size), small_items(requests, engines, size, 16)):
        assert sorted(itertools.chain(*answers_in(items))) == list(itertools.product(range(prompts), range(samples)))
        assert max(map(len, answers_in(items))) <= size and len(items) >= engines


def test_long_answers_to_a_prompt_spread_over_vllms_engines_and_short_ones_share_it():
    requests = [SamplingRequest([1] * 1000, list(range(16)))] * 32
    assert {len(each) for each in answers_in(small_items(requests, 8, 64, 32768))} == {1}
    assert {len(each) for each in answers_in(small_items(requests, 8, 64, 128))} == {16}


def queues(sizes, count):
    port = device.listen("127.0.0.1")
    clients = run_in_threads([functools.partial(device.rendezvous, "127.0.0.1", port, n, count) for n in range(count)])
    return [SharedQueue("call", sizes, Engines(client, rank, count)) for rank, client in enumerate(clients)]


def test_an_engine_with_long_answers_takes_fewer_whatever_the_timing():
    def engine(queue, passes, chance):
        """It has room for two answers, each of which takes it this many deals."""
        taken, left = [], []
        while not queue.is_dealt:
            threading.Event().wait(chance.random() / 500)
            new = queue.deal(2 - len(left))
            taken += new
            left = [count - 1 for count in left + [passes] * len(new) if count > 1]
        return taken

    def run(seed):
        chance = random.Random(seed)
        engines = zip(queues([1] * 24, 2), (5, 1), strict=True)
        return run_in_threads([functools.partial(engine, queue, passes, chance) for queue, passes in engines])

    slow, quick = run(0)
    assert sorted(slow + quick) == list(range(24)) and len(slow) == 4
    assert run(1) == [slow, quick]


def test_what_a_deal_leaves_goes_to_the_engine_that_asks_first():
    slow, quick = queues([2] * 7, 2)
    assert run_in_threads([lambda: slow.deal(3), lambda: quick.deal(3)]) == [[0, 2], [1, 3]]
    assert (list(quick.first_come()), list(slow.first_come())) == ([4, 5, 6], [])
