"""The harness's view of a model that our workers hold. It tokenises and truncates as the harness's `hf` model does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ..errors import InputError
from ..models.building import position_limit
from ..models.files import load_config
from .workers import BenchmarkWorkers, Decoding, Responses

#: The harness's own default for a task that sets no `max_gen_toks`.
DEFAULT_NEW_TOKENS = 256
#: What each rank gets in one call, between two updates of the progress bar and two checkpoints.
CONTINUATIONS_PER_RANK = 256
DOCUMENTS_PER_RANK = 16
#: The keys of a task's `generation_kwargs` that the samplers can follow.
_FOLLOWED = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}

TokenPair = tuple[list[int], list[int]]


def decoding_of(generation_kwargs: Mapping[str, Any]) -> Decoding:
    """Translate a task's `generation_kwargs`."""
    options = normalize_gen_kwargs(dict(generation_kwargs), DEFAULT_NEW_TOKENS)
    stop_strings = tuple(str(stop) for stop in options["until"] if stop)
    if not options["do_sample"]:
        return Decoding(options["max_gen_toks"], stop_strings)

    top_k = options.get("top_k")
    if top_k is not None and top_k < 1:
        top_k = None
    temperature = float(options.get("temperature", 1.0))
    return Decoding(options["max_gen_toks"], stop_strings, temperature, options.get("top_p") or 1.0, top_k)


def ignored_options(generation_kwargs: Mapping[str, Any]) -> list[str]:
    """List the keys of a task's `generation_kwargs` that have no effect here."""
    return sorted(normalize_gen_kwargs(dict(generation_kwargs), DEFAULT_NEW_TOKENS).keys() - _FOLLOWED)


class WorkerLanguageModel(TemplateLM):
    """Answers the harness's three kinds of request. A request and its answer have `length` tokens at most."""

    def __init__(self, workers: BenchmarkWorkers, responses: Responses, length: int, seed: int) -> None:
        super().__init__()
        self.workers = workers
        self.responses = responses
        self.seed = seed
        self.tokenizer = workers.renderer.tokenizer
        self._prefix_text = self.tokenizer.decode(self.prefix_token_id)

        config = load_config(workers.folder, str(workers.folder))
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or length
        if position_limit(config):  # the last token, which is only predicted, takes a position here too
            positions -= 1
        self.max_length = min(length, positions)
        self._limit_name = "evaluate.benchmark_length"
        if positions < length:
            self._limit_name = "the model's number of positions"

    @property
    def eot_token_id(self) -> int:
        """The token that ends a text."""
        if self.tokenizer.eos_token_id is None:
            return self.workers.renderer.terminator
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token from which a text with no context is predicted."""
        if self.tokenizer.bos_token_id is None:
            return self.eot_token_id
        return self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        """The name under which the harness would cache requests that have a chat template."""
        return self.workers.folder.name

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Render a conversation. Without `add_generation_prompt`, its last message is left open to be continued."""
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        """Tokenise a text. By default it gets the tokenizer's first token, unless it spells that itself."""
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix_text)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def _last_tokens(self, context: list[int], room: int) -> list[int]:
        """Cut off the start of a context that has more than `room` tokens."""
        if room < 1:
            raise InputError(f"{self.responses.title}: an answer does not fit {self._limit_name}, {self.max_length}.")
        if len(context) > room:
            self.responses.report.warn_once(
                "benchmark length",
                f"{self.responses.title}: some items lose their start, to fit {self._limit_name}, {self.max_length}.",
            )
        return context[-room:]

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        """Return each continuation's log-prob after its context, and whether greedy decoding would write it."""

        def respond(batch: Sequence[Any], first: int) -> list[tuple[float, bool]]:
            return TemplateLM.loglikelihood(self, list(batch), disable_tqdm=True)

        batch_size = CONTINUATIONS_PER_RANK * len(self.workers.model.ranks)
        return [tuple(response) for response in self.responses.collect(requests, batch_size, respond)]

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **options: Any) -> list[Any]:
        """Answer requests that the base class has tokenised. The last token is no input, so there may be one more."""
        pairs = []
        for _, context, continuation in requests:
            room = self.max_length + 1 - len(continuation)
            pairs.append((self._last_tokens(context or [self.prefix_token_id], room), continuation))
        return self.workers.log_likelihoods(pairs)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        """Return each whole document's log-prob. A long one is read in windows."""
        batch_size = DOCUMENTS_PER_RANK * len(self.workers.model.ranks)
        return self.responses.collect(requests, batch_size, self._read_documents)

    def _read_documents(self, requests: Sequence[Any], first: int) -> list[float]:
        windows: list[TokenPair] = []
        owners = []
        for place, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                windows.append(make_disjoint_window(window))
                owners.append(place)

        totals = [0.0] * len(requests)
        for place, (log_prob, _) in zip(owners, self.workers.log_likelihoods(windows), strict=True):
            totals[place] += log_prob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        """Continue each context as its `generation_kwargs` say."""
        longest = max(decoding_of(request.args[1]).max_new_tokens for request in requests)
        return self.responses.collect(requests, self.workers.sampler.prompts_per_call(1, longest), self._write)

    def _write(self, requests: Sequence[Any], first: int) -> list[str]:
        places_by_decoding = defaultdict(list)
        for place, request in enumerate(requests):
            places_by_decoding[decoding_of(request.args[1])].append(place)

        texts: dict[int, str] = {}
        for decoding, places in places_by_decoding.items():
            room = self.max_length - decoding.max_new_tokens
            contexts = []
            for place in places:
                context = self.tok_encode(requests[place].args[0]) or [self.prefix_token_id]
                contexts.append(self._last_tokens(context, room))
            seeds = [(self.seed, first + place) for place in places]
            texts.update(zip(places, self.workers.write(contexts, seeds, decoding), strict=True))
        return [texts[place] for place in range(len(requests))]
