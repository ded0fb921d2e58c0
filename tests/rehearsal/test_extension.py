"""What we add to the official vLLM's workers."""

from types import SimpleNamespace

import torch
from vllm.config import ParallelConfig, WeightTransferConfig
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.v1.worker.gpu_worker import Worker

from rlhf_core.workers.sync import vllm_backend
from rlhf_core.workers.weights import to_bucket


def test_the_extension_hides_nothing_of_a_worker_and_finds_its_model():
    ours = [name for name in vars(vllm_backend.Extension) if not name.startswith("_")]
    assert len(ours) == 2 and not any(hasattr(Worker, name) for name in ours)
    assert Worker.get_model(SimpleNamespace(model_runner=SimpleNamespace(get_model=lambda: "model"))) == "model"


def test_our_backend_takes_weights_from_the_object_store():
    loaded = {}
    config = SimpleNamespace(parallel_config=ParallelConfig(), model_config=None)
    model = SimpleNamespace(load_weights=loaded.update)
    backend = WeightTransferConfig(backend=vllm_backend.NAME)
    engine = WeightTransferEngineFactory.create_engine(backend, config, torch.device("cuda", 0), model)
    engine.init_transfer_engine(engine.parse_init_info({"channel": "store", "rank_offset": 1}))
    engine.update_weights({"bucket": to_bucket({"weight": torch.arange(3.0)})})
    assert loaded["weight"].tolist() == [0, 1, 2]
