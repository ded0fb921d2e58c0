"""A LoRA update in 16 bits, and fused experts, on their way between files, the trainer and the sampler."""

from types import SimpleNamespace

import pytest
import torch
from model_kit import save_model, tiny_model

from rlhf_core.config.optimisation import Lora
from rlhf_core.modeling.lora import add_adapters
from rlhf_core.modeling.nf4 import Nf4Linear
from rlhf_core.modeling.rounding import add_update
from rlhf_core.models.fused_experts import parts_in_files
from rlhf_core.models.stored_weights import StoredWeights
from rlhf_core.workers import weights
from rlhf_core.workers.sync.senders import OutgoingWeights


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_far_below_the_precision_survives_on_average(dtype):
    torch.manual_seed(0)
    weight = (0.5 + torch.rand(1000, 1000)).to(dtype) * torch.tensor([1, -1] * 500, dtype=dtype)
    update = torch.randn(1000, 1000).sign() * torch.finfo(dtype).eps / 50
    assert torch.equal((weight + update).to(dtype), weight)
    merged = add_update(weight, update)
    change = merged.float() - weight.float()
    assert float((change * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.03)
    assert (change.abs() <= torch.finfo(dtype).eps).all() and (change * update >= 0).all()
    assert torch.equal(add_update(weight, update), merged)
    assert torch.equal(add_update(weight, 0 * update), weight)


def test_a_later_stage_finds_the_same_4_bit_weights_under_an_update_that_survives():
    torch.manual_seed(0)
    plain = torch.nn.Linear(512, 512, bias=False)
    factors = [(0.005 * torch.randn(shape)).bfloat16() for shape in ((16, 512), (512, 16))]
    layer = Nf4Linear(plain, (0.02 * torch.randn(512, 512)).bfloat16(), factors)
    merged = weights._merged(layer)
    assert torch.equal(Nf4Linear(plain, merged, factors).unpacked(), layer.unpacked())
    change, update = merged.float() - layer.unpacked(), layer.earlier_update()
    assert 0.95 < (change * update).sum() / update.square().sum() < 1.03


def outgoing(model, file_names=True):
    return OutgoingWeights(model, SimpleNamespace(file_names=file_names, bucket_bytes=2**12))


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "mixtral", "qwen3_moe"])
def test_what_is_announced_is_sent_and_a_rank_that_only_helps_merges_nothing(architecture, monkeypatch):
    model = tiny_model(architecture).bfloat16()
    add_adapters(model, Lora(rank=2))
    sent = [item for bucket in outgoing(model).gathered(True, weights.HOST) for item in bucket.items()]
    assert len(sent) == len(list(tiny_model(architecture).parameters()))
    monkeypatch.setattr(weights, "_merged", None)
    announced = list(outgoing(model).blanks())
    assert [(name, x.shape, x.dtype) for name, x in announced] == [(name, x.shape, x.dtype) for name, x in sent]
    assert list(outgoing(model).gathered(False, weights.HOST)) == []


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_experts_are_read_into_their_places_and_split_with_no_copy(tmp_path, architecture, monkeypatch):
    model = tiny_model(architecture)
    stored = StoredWeights(model, save_model(tmp_path, architecture))
    monkeypatch.setattr(StoredWeights, "_read_by_index", lambda *_: pytest.fail("it was put together by masks"))
    fused = outgoing(model).fused
    assert len(fused) == 4
    for name in fused:
        whole = stored.read([name])
        assert torch.equal(whole, model.get_parameter(name))
        for part, view in parts_in_files(model, name, whole).items():
            assert view._base is whole and torch.equal(view, stored.files.read(part))
