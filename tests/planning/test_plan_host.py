"""The layout that `rlhf host` gives its engine, and the models that it opens or refuses."""

import shutil

import pytest
from model_kit import save_model
from plan_kit import GIB, write_model
from tokenizer_kit import tiny_tokenizer

from rlhf_core.config.files import build_settings
from rlhf_core.config.hardware import NodeSpec
from rlhf_core.errors import DoesNotFitError, InputError
from rlhf_core.hosting.champion import Champion, ChampionReader
from rlhf_core.hosting.served_models import ModelOpener, own_folder
from rlhf_core.hosting.sizing import plan_engine
from rlhf_core.rounds.history import Choice, Outcome, add_choice, write_outcome
from rlhf_core.workspace.git import commit_only, git


def plan(root, name, gpus, context=None, engine="vllm", gpu_gib=80, **role):
    node = NodeSpec(gpus=gpus, gpu_memory=gpu_gib * GIB * bool(gpus), memory=(1000 if gpus else 16) * GIB)
    settings = build_settings({"precision": "bf16", "roles.sampler": {"engine": engine, **role}})
    return plan_engine(root / write_model(root, name), name, settings, node, context)


@pytest.mark.parametrize(
    ("name", "gpus", "role", "layout"),
    [
        ("8b", 8, {}, (1, 0.4)),
        ("13b", 8, {}, (2, 0.9)),
        ("llama-3-70b", 8, {}, (4, 0.9)),
        ("8b", 8, {"tensor_parallel": 2, "memory_share": 0.25, "workers": 4}, (2, 0.25)),
    ],
)
def test_an_engine_takes_the_fewest_gpus_and_the_smaller_share_that_are_enough(tmp_path, name, gpus, role, layout):
    found = plan(tmp_path, name, gpus, **role)
    assert (found.role.tensor_parallel, found.role.memory_share) == layout
    assert found.needs.gpus == layout[0] and found.context_length == 8192
    assert found.needs.gpu_bytes == pytest.approx(layout[1] * 80 * GIB, abs=GIB)


def test_the_built_in_sampler_gets_a_batch_whose_whole_contexts_fit(tmp_path):
    found = plan(tmp_path, "135m", 0, engine="builtin")
    assert found.role.batch_size == 16 and 16 * 8192 * 23040 < found.needs.host_bytes < 0.4 * 16 * GIB
    assert plan(tmp_path, "135m", 0, 512, engine="builtin").role.batch_size == 128


def test_a_model_that_does_not_fit_is_refused_with_what_would_help(tmp_path):
    with pytest.raises(DoesNotFitError, match=r"llama-3-70b does not fit.*vLLM on 1 GPU.*vllm serve"):
        plan(tmp_path, "llama-3-70b", 1)
    with pytest.raises(DoesNotFitError, match="Only vLLM splits"):
        plan(tmp_path, "llama-3-70b", 8, engine="builtin")
    with pytest.raises(DoesNotFitError, match="It fits with --context-length 16384"):
        plan(tmp_path, "8b", 1, 131072, gpu_gib=24)
    assert plan(tmp_path, "8b", 1, 16384, gpu_gib=24).role.memory_share == 0.9
    with pytest.raises(InputError, match="tensor_parallel is 4, but the host can have 2"):
        plan(tmp_path, "8b", 2, tensor_parallel=4)


def test_a_host_keeps_a_model_as_it_was_and_refuses_one_that_cannot_chat(tmp_path):
    chat = save_model(tmp_path / "chat", tokenizer=tiny_tokenizer(chat=True))
    weights = (chat / "model.safetensors").read_bytes()
    save_model(tmp_path / "plain")
    save_model(tmp_path / "scorer", scorer=True)
    (tmp_path / "hosts/host-killed").mkdir(parents=True)
    settings = build_settings({"roles.sampler.engine": "builtin"})

    with own_folder(tmp_path / "hosts") as folder, own_folder(tmp_path / "hosts") as another:
        opener = ModelOpener(tmp_path, folder, settings, NodeSpec(memory=16 * GIB), None)
        for name, reason in {"plain": "has no chat template", "scorer": "is a reward model"}.items():
            with pytest.raises(InputError, match=f"{name} {reason}"):
                opener.open(name)
        served = opener.open("chat")
        assert set((tmp_path / "hosts").glob("host-*")) == {folder, another}
        assert list(folder.glob("model-*")) == [served.folder]

        shutil.rmtree(chat)
        served.require_unchanged()
        assert (served.folder / "model.safetensors").read_bytes() == weights
        (served.folder / "model.safetensors").write_bytes(weights[:-1])
        with pytest.raises(InputError, match="written over"):
            served.require_unchanged()
    assert not folder.exists()


def test_a_promotion_counts_once_it_is_committed_and_a_rollback_at_once(tmp_path):
    git(tmp_path, "init")
    reader, seen = ChampionReader(tmp_path), []
    for number, promoted in enumerate([True, False, True], start=1):
        details = {"time": "", "parent": 0, "checks": [], "metrics": {}, "sft": "", "settings": ""}
        write_outcome(tmp_path, Outcome(number=number, promoted=promoted, model={"md5": str(number)}, **details))
        seen.append(reader.read().name)
        commit_only(tmp_path, ["rounds"], [], "A round")
        seen.append(reader.read().name)
    assert seen == ["sft", *["round-0001"] * 4, "round-0003"]
    add_choice(tmp_path, Choice(after=3, champion=2, model={"md5": "2"}, sft=""))
    assert reader.read() == Champion("round-0002", "2")
