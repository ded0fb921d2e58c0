"""Checkpoints on four ranks and on three, with the bytes counted on their way to a real S3 server."""

import os
import zlib
from unittest import mock

import pytest
import torch
from model_kit import random_groups, save_model
from rig import open_rig
from s3_kit import Outage
from safetensors.torch import save_file
from state_kit import imitate, save, state_of
from workspace_kit import weights

from rlhf_core.storage.store import Store

GROUPS = random_groups((3, 4), (2, 9), (6, 2), (4, 4), (5, 3))
#: Three divides none of these.
SIZE = {"hidden_size": 128, "intermediate_size": 512, "vocab_size": 1000}
AVERAGED = {"spec": {"ema_decay": 0.5}}


@pytest.fixture(scope="module")
def way(s3_server):
    with Outage(s3_server) as way, mock.patch.dict(os.environ, way.environment):
        yield way


@pytest.fixture(scope="module")
def rig(way):
    with open_rig(["policy", "critic"], policy={"workers": 4}, critic={"workers": 3}) as rig:
        yield rig


def advance(policy):
    policy.step(imitate(GROUPS), 0.01).result()
    policy.update_average()


def moved(way, action):
    way.passed.clear()
    return action(), way.passed.copy()


@pytest.mark.parametrize(("first", "second"), [(3, 2), (0, 3), (2, 0)])
def test_each_byte_is_written_once_and_read_once_whatever_the_layout(rig, way, s3_server, tmp_path, first, second):
    folder, place = save_model(tmp_path, **SIZE), Store(f"s3://{s3_server.bucket}/sharded/{first}", 60)
    policy = rig.load(folder, ranks=4, zero_stage=first, **AVERAGED)
    advance(policy)
    state = state_of(policy)
    size = sum(tensor.nbytes for tensor in state.values())
    saved, passed = moved(way, lambda: save(policy, place))
    print(f"{size} bytes, written {passed['got'] / size:.3f} times")
    assert size < passed["got"] < 1.2 * size and passed["sent"] < 0.01 * size
    files = s3_server.filesystem().du(place.url, total=False)
    assert max(files.values()) < 1.01 * size / 4

    for ranks, zero_stage in [(4, first), (3, second)]:
        policy = rig.load(folder, ranks=ranks, zero_stage=zero_stage, **AVERAGED)
        _, passed = moved(way, lambda policy=policy: policy.restore(place, saved))
        print(f"read {passed['sent'] / size:.3f} times on {ranks} ranks")
        assert size < passed["sent"] < 1.2 * size
        torch.testing.assert_close(state_of(policy), state, atol=0, rtol=0)
    unbroken = rig.load(folder, ranks=4, zero_stage=first, **AVERAGED)
    advance(unbroken)
    ours, theirs = (each.step(imitate(GROUPS), 0.01).result()["loss"] for each in (policy, unbroken))
    assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("in_background", [True, False])
def test_a_save_of_many_files_has_the_state_of_its_own_step(rig, tmp_path, in_background):
    folder, place = save_model(tmp_path / "model", **SIZE), Store(str(tmp_path / "checkpoint"))
    policy = rig.load(folder, ranks=3, zero_stage=3)
    advance(policy)
    state = state_of(policy)
    small_files = "from rlhf_core.workers import sharded_files; sharded_files.FILE_ELEMENTS = {}"
    policy.ranks.call("builtins:exec", small_files.format(50_000), {}).result()
    saved = policy.start_save(place, in_background)
    advance(policy)
    policy.finish_save()
    policy.restore(place, saved)
    policy.ranks.call("builtins:exec", small_files.format(2**24), {}).result()
    assert len(place.children()) > 30
    torch.testing.assert_close(state_of(policy), state, atol=0, rtol=0)


def test_format_1_resumes_on_three_ranks_and_the_average_is_exported(rig, tmp_path):
    folder = save_model(tmp_path / "model", **SIZE)
    policy = rig.load(folder, ranks=4, **AVERAGED)
    advance(policy)
    save_file(state := state_of(policy), file := tmp_path / "00000.safetensors")
    policy = rig.load(folder, ranks=3, zero_stage=3, **AVERAGED)
    saved = {"files": {file.name: zlib.crc32(file.read_bytes())}, "counters": {"steps": 1}}
    policy.restore(Store(str(tmp_path)), saved)
    torch.testing.assert_close(state_of(policy), state, atol=0, rtol=0)
    policy.export(Store(str(tmp_path / "out")), averaged=True)
    exported = weights(tmp_path / "out")
    torch.testing.assert_close(exported, {name: state[f"model.{name}:average"] for name in exported}, atol=0, rtol=0)
    assert len(exported) == len(state) / 4
