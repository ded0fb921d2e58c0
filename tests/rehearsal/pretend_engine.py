"""What stands in for vLLM's `LLM`, whose kernels need a GPU. Its arguments and its weight transfer are vLLM's own."""

import functools
import inspect
from types import SimpleNamespace

import pretend_cuda
import torch
import vllm
from transformers import AutoConfig, AutoModelForCausalLM
from vllm.config import ParallelConfig
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.logprobs import append_logprobs_for_next_position, create_sample_logprobs
from vllm.model_executor.model_loader import reload
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine.llm_engine import LLMEngine

from rlhf_core.modeling.episode_decoding import BuiltinTurns
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy
from rlhf_core.models.fused_experts import parts_in_files
from rlhf_core.trajectories import SamplingOptions, TurnRequest


def called_like(real):
    """Make a class refuse the calls that the class `real` would."""

    def checked(method):
        signature = inspect.signature(getattr(real, method.__name__))

        @functools.wraps(method)
        def call(*args, **options):
            signature.bind(*args, **options)
            return method(*args, **options)

        return call

    def decorate(ours):
        for name, method in list(vars(ours).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(ours, name, checked(method))
        return ours

    return decorate


class Model:
    """It starts with random weights, and takes only tensors that the model's files have."""

    def __init__(self, folder):
        self.policy = Policy(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)))
        choose_layout(self.policy, pretend_cuda.CPU, torch.float32)
        self.places = {}
        for name, parameter in self.policy.model.named_parameters():
            self.places |= parts_in_files(self.policy.model, name, parameter.data)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.places[name].copy_(tensor)


@called_like(LLMEngine)
class Engine:
    def __init__(self, llm, max_model_len):
        self.llm = llm
        self.model_config = SimpleNamespace(max_model_len=max_model_len)
        self.writer = None

    def add_request(self, number, prompt, settings):
        assert not self.llm.asleep, "it samples while asleep"
        self.flat = settings.flat_logprobs
        sampling = SamplingOptions(settings.max_tokens, settings.temperature, settings.stop_token_ids)
        self.writer = self.writer or BuiltinTurns(self.llm.model.policy, sampling, pretend_cuda.CPU)
        self.writer.add(TurnRequest(int(number), prompt["prompt_token_ids"], settings.max_tokens, settings.seed))

    def has_unfinished_requests(self):
        return bool(self.writer and self.writer.is_busy)

    def step(self):
        results = []
        for number, written in self.writer.step().items():
            self.writer.forget(number)
            log_probs = create_sample_logprobs(self.flat)
            for token, value in zip(written.tokens.tolist(), written.log_probs.tolist(), strict=True):
                append_logprobs_for_next_position(log_probs, [token], [value], [None], 1, 0)
            output = vllm.CompletionOutput(0, "", written.tokens.tolist(), None, log_probs)
            results.append(SimpleNamespace(request_id=str(number), outputs=[output], finished=True))
        return results


@called_like(vllm.LLM)
class LLM:
    def __init__(self, folder, **arguments):
        settings = vllm.EngineArgs(model=folder, **arguments)
        assert settings.load_format == "dummy" and settings.enable_sleep_mode
        pretend_cuda.note("engine", **{name: arguments[name] for name in ("gpu_memory_utilization", "max_num_seqs")})
        self.model = Model(folder)
        self.llm_engine = Engine(self, settings.max_model_len)
        self.asleep = set()
        config = SimpleNamespace(parallel_config=ParallelConfig(), model_config=SimpleNamespace(model=folder))
        self.transfer = WeightTransferEngineFactory.create_engine(
            settings.weight_transfer_config, config, pretend_cuda.CPU, self.model
        )
        self.worker = resolve_obj_by_qualname(settings.worker_extension_cls)()
        self.worker.model_config = config.model_config
        self.worker.vllm_config = config
        self.worker.get_model = lambda: self.model

    def collective_rpc(self, method):
        getattr(self.worker, method)()

    def sleep(self, level):
        self.asleep = {"weights", "kv_cache"}
        for weight in self.model.places.values() if level == 2 else ():
            weight.fill_(torch.nan)

    def wake_up(self, tags):
        self.asleep -= set(tags or self.asleep)

    def reset_prefix_cache(self):
        pass

    def init_weight_transfer_engine(self, request):
        self.transfer.init_transfer_engine(self.transfer.parse_init_info(request["init_info"]))

    def start_weight_update(self):
        assert "weights" not in self.asleep, "weights are written into memory that is asleep"
        self.transfer.start_weight_update()

    def update_weights(self, request):
        self.transfer.update_weights(request["update_info"])

    def finish_weight_update(self):
        self.transfer.finish_weight_update()


def install():
    vllm.LLM = LLM
    torch.cuda.device_count = lambda: 1
    # These two rebuild vLLM's own layers for its kernels.
    reload.start_reload = reload.finish_reload = lambda *_: None
