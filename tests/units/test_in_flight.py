"""The batches in flight, in a checkpoint of each format."""

import gzip
import json
from dataclasses import replace

import numpy as np
import pytest
from tokenizer_kit import tiny_tokenizer

from rlhf_core.cluster.worker_group import Pending
from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.rl.in_flight import FILE, InFlight
from rlhf_core.storage.chunks import DamagedError
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import Branch, Trajectory, Transcript

RENDERER = Renderer(tiny_tokenizer())
HI, OK = (RENDERER.encoder.plain([text])[0] for text in ("hi", "ok"))
ANSWER = {"tokens": HI, "log_probs": [-0.5] * len(HI), "trained": None, "prompt": None, "version": 2}
EPISODE = {
    "tokens": [5, 6, *OK],
    "log_probs": [-0.25] * (1 + len(OK)),
    "trained": [True, False, *[True] * len(OK)],
    "prompt": [1, 2],
    "version": 1,
}
TRANSCRIPT = Transcript([{"role": "user", "content": "Go"}], turns=2, reward=0.5, ending="done")


def assert_restored(place, saved):
    restored = InFlight(1, RENDERER)
    restored.restore(place, saved)
    ((answer, episode),) = restored.batches[3].result()
    for sample, fields in ((answer, ANSWER), (episode, EPISODE)):
        values = {name: getattr(sample, name) for name in fields}
        assert {name: x.tolist() if hasattr(x, "tolist") else x for name, x in values.items()} == fields
    assert (answer.text, answer.transcript, episode.text, episode.transcript) == ("hi", None, "ok", TRANSCRIPT)


def test_they_come_back_whole_and_damage_is_noticed(tmp_path):
    in_flight = InFlight(1, RENDERER)
    in_flight.batches[3] = Pending(lambda: [[Trajectory.of(**ANSWER), Trajectory.of(**EPISODE, transcript=TRANSCRIPT)]])
    in_flight.advance(3)
    saved = in_flight.start_save(Store(str(tmp_path)), in_background=False)
    assert_restored(Store(str(tmp_path)), saved)
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes().replace(b"done", b"gone"))
    with pytest.raises(DamagedError):
        assert_restored(Store(str(tmp_path)), saved)


def test_an_agents_episode_comes_back_with_its_branches_and_its_other_conversations(tmp_path):
    transcript = replace(TRANSCRIPT, other_conversations=[[{"role": "user", "content": "Before"}]])
    retried = Trajectory.of([*HI, *OK], [-1.0] * len(HI + OK), prompt=[1, 2], transcript=transcript)
    in_flight = InFlight(1, RENDERER)
    in_flight.batches[0] = Pending(lambda: [[replace(retried, branches=[Branch(2 + len(HI), 1)])]])
    saved = in_flight.start_save(Store(str(tmp_path)), in_background=False)

    restored = InFlight(1, RENDERER)
    restored.restore(Store(str(tmp_path)), saved)
    ((episode,),) = restored.batches[0].result()
    assert [(branch.start, branch.parent) for branch in episode.branches] == [(2 + len(HI), 1)]
    assert (episode.text, episode.transcript) == ("ok", transcript)


def test_those_of_format_2_are_read(tmp_path):
    old_transcript = {name: getattr(TRANSCRIPT, name) for name in ("messages", "turns", "reward", "ending")}
    answer = {"prompt": None, "version": 2, "transcript": None, "tokens": "a", "log_probs": "b"}
    episode = {"prompt": [1, 2], "version": 1, "transcript": old_transcript, "tokens": "c", "log_probs": "d"}
    index = json.dumps({"3": [[answer, episode | {"trained": "e"}]]}).encode()
    arrays = [HI, ANSWER["log_probs"], EPISODE["tokens"], EPISODE["log_probs"], EPISODE["trained"]]
    np.savez(tmp_path / FILE, index=np.frombuffer(index, np.uint8), **dict(zip("abcde", arrays, strict=True)))
    assert_restored(Store(str(tmp_path)), {"format": 2, "indexes": [FILE]})


def test_those_of_format_1_are_read(tmp_path):
    stored = {"3": [[ANSWER | {"transcript": None}, EPISODE | {"transcript": vars(TRANSCRIPT)}]]}
    (tmp_path / "batches.json.gz").write_bytes(gzip.compress(json.dumps(stored).encode()))
    assert_restored(Store(str(tmp_path)), {"format": 1, "indexes": ["batches.json.gz"]})
