"""vLLM 0.32 reads a `WeightSource` in another way than the release that the rehearsal runs."""

from types import SimpleNamespace

from model_kit import tiny_model

from rlhf_core.workers.sync.senders import OutgoingWeights, weight_source


def test_our_weights_are_a_source_for_it():
    model = tiny_model()
    source = weight_source(OutgoingWeights(model, SimpleNamespace(file_names=True, bucket_bytes=1)), keep=True)
    expected = [(name, tuple(weight.shape)) for name, weight in model.named_parameters()]
    assert [(each.name, each.shape) for each in source.metadata()] == expected
    assert [(name, tuple(weight.shape)) for name, weight in source] == expected
