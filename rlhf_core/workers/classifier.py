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

#: The positions of a model whose config names no limit.
_UNLIMITED = 2**20


class ClassifierWorker:
    """One rank of a classifier. `RemoteClassifier` calls its public methods by name."""

    def __init__(self, spec: ClassifierSpec, precision: str) -> None:
        self.spec = spec
        self.device = device.current()

        folder = spec.files.fetch()
        self.tokenizer = load_tokenizer(folder)
        self.tokenizer.truncation_side = "left"  # the answer comes last
        self.tokenizer.padding_side = "right"
        self.model = load_whole(AutoModelForSequenceClassification, folder, device.DTYPES[precision])

        positions = getattr(self.model.config, "max_position_embeddings", _UNLIMITED)
        self.max_length = min(self.tokenizer.model_max_length, positions)

    def warnings(self) -> list[str]:
        """Return no warnings. Every kind of worker is asked for some."""
        return []

    def why_padded(self) -> str | None:
        """Return None: a classifier has no faster layout to miss."""
        return None

    def sleep(self) -> None:
        """Move the weights to host memory until the next call."""
        self.model.to("cpu")
        device.release_memory()

    def _scores(self, logits: torch.Tensor) -> list[float]:
        """Read a score from each row of logits. A row that is not finite scores NaN."""
        if self.spec.label is None:
            scores = logits[:, 0]
        else:
            has_label = logits.argmax(-1) == self.spec.label
            scores = has_label.float()
        return scores.where(logits.isfinite().all(-1), torch.nan).tolist()

    @torch.no_grad()
    def score(self, texts: Sequence[tuple[str, ...]]) -> list[float]:
        """Return a score for each item, which is one text or a pair of a prompt and an answer."""
        self.model.to(self.device)
        encoded = [self.tokenizer(*item, truncation=True, max_length=self.max_length) for item in texts]
        groups = [Group(item["input_ids"], []) for item in encoded]

        # With no padding token, each item goes through alone.
        can_pad = self.tokenizer.pad_token_id is not None and self.model.config.pad_token_id is not None
        budget = self.spec.layout.micro_batch_tokens if can_pad else 1

        scores = []
        for indices in split_by_budget(groups, budget, packed=False):
            beat("classifying")
            inputs = self.tokenizer.pad([encoded[index] for index in indices], padding=can_pad, return_tensors="pt")
            logits = self.model(**inputs.to(self.device)).logits.float()
            scores += self._scores(logits)
        return scores
