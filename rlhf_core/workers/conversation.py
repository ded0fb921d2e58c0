"""Chatting with a model in this process, with the prompts rendered as they were in training."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, TextStreamer
from transformers.utils import logging

from ..datasets.render.renderer import Renderer, load_tokenizer
from ..datasets.rows import Message
from ..errors import InputError
from ..models.building import position_limit
from ..models.files import load_config
from . import device
from .loading import class_for, load_whole


class _AnswerStreamer(TextStreamer):
    """Decodes an answer as it is written. Its stop token is left out, and the marks around a thought stay."""

    def __init__(self, renderer: Renderer, write: Callable[[str], None]) -> None:
        super().__init__(renderer.tokenizer, skip_prompt=True)
        self.stop_ids = renderer.stop_ids
        self.write = write

    def put(self, value: torch.Tensor) -> None:
        """Take the prompt, or the next token unless it is a stop token."""
        if self.next_tokens_are_prompt or int(value) not in self.stop_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """Pass on a piece of decoded text."""
        self.write(text)


def _generation_config(renderer: Renderer, max_new_tokens: int, temperature: float) -> Any:
    """Make settings that sample from the whole vocabulary or, at temperature 0, decode greedily."""
    settings: dict[str, Any] = {
        "max_new_tokens": max_new_tokens,
        "eos_token_id": list(renderer.stop_ids),
        "pad_token_id": renderer.terminator,
    }
    if temperature:
        settings.update(do_sample=True, temperature=temperature, top_k=0)
    return GenerationConfig(**settings)


class Conversation:
    """A loaded model, and the messages that have been exchanged with it."""

    def __init__(self, folder: Path, max_new_tokens: int, temperature: float, seed: int | None) -> None:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        config = load_config(folder, str(folder))
        if any(name.endswith("Classification") for name in config.architectures or ()):
            raise InputError(f"{folder} is a reward model, which scores answers and writes none.")
        self.renderer = Renderer(load_tokenizer(folder))

        precision = device.set_up(torch.get_num_threads())
        placement: dict[str, Any] = {}
        if device.gpu_count():
            placement["device_map"] = "auto"
        self.model = load_whole(class_for(folder, "policy"), folder, device.DTYPES[precision], **placement)
        self.model.generation_config = _generation_config(self.renderer, max_new_tokens, temperature)

        self.positions = position_limit(config)
        self.messages: list[Message] = []
        if seed is None:
            torch.seed()
        else:
            torch.manual_seed(seed)

    def answer(self, text: str, write: Callable[[str], None]) -> None:
        """Answer one turn, streaming the pieces to `write`. A model with no chat template sees no earlier turns."""
        earlier = self.messages if self.renderer.is_chat else []
        messages = [*earlier, {"role": "user", "content": text}]
        prompt = self.renderer.prompt_ids(messages)
        if self.positions and len(prompt) + self.model.generation_config.max_new_tokens > self.positions:
            raise InputError(
                f"The conversation and its answer would not fit in the model's {self.positions} positions."
            )

        ids = torch.tensor([prompt], device=self.model.device)
        streamer = _AnswerStreamer(self.renderer, write)
        output = self.model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer)

        answer = self.renderer.decode(output[0, len(prompt) :].tolist())
        self.messages = [*messages, {"role": "assistant", "content": answer}]
