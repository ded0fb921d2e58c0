"""A sequence classifier that reads text with its own tokenizer: a judge, or a reward model that is an encoder."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForSequenceClassification

from ..datasets.render.renderer import load_tokenizer
from ..modeling.packing import split_by_budget
from ..runtime.heartbeat import beat
from ..trajectories import Group
from . import device
from .loading import load_whole
from .specs import ClassifierSpec


class ClassifierWorker:
    def __init__(self, spec: ClassifierSpec, precision: str) -> None:
        folder = spec.files.fetch()
        self.spec, self.device = spec, device.current()
        self.tokenizer = load_tokenizer(folder)
        self.tokenizer.truncation_side = "left"  # the answer comes last
        self.tokenizer.padding_side = "right"
        self.model = load_whole(AutoModelForSequenceClassification, folder, device.DTYPES[precision])
        self.limit = min(self.tokenizer.model_max_length, getattr(self.model.config, "max_position_embeddings", 2**20))

    def warnings(self) -> list[str]:
        return []

    def why_padded(self) -> str | None:
        return None

    def sleep(self) -> None:
        self.model.to("cpu")
        device.release_memory()

    @torch.no_grad()
    def score(self, texts: Sequence[tuple[str, ...]]) -> list[float]:
        """Return a score for each item, which is one text or a pair of a prompt and an answer."""
        self.model.to(self.device)
        encoded = [self.tokenizer(*text, truncation=True, max_length=self.limit) for text in texts]
        can_pad = self.tokenizer.pad_token_id is not None and self.model.config.pad_token_id is not None
        budget = self.spec.layout.micro_batch_tokens if can_pad else 1
        scores = []
        for run in split_by_budget([Group(item["input_ids"], []) for item in encoded], budget, packed=False):
            beat("classifying")
            inputs = self.tokenizer.pad([encoded[i] for i in run], padding=can_pad, return_tensors="pt")
            logits = self.model(**inputs.to(self.device)).logits.float()
            verdicts = logits[:, 0] if self.spec.label is None else (logits.argmax(-1) == self.spec.label).float()
            scores += verdicts.where(logits.isfinite().all(-1), torch.nan).tolist()
        return scores
