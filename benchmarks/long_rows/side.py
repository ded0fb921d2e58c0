"""Runs one side of one job in a process of its own, which frees the GPU as it ends. It writes its result as JSON."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch

from .jobs import Job, save_random_model

if __name__ == "__main__":
    side, fields, folder, result = sys.argv[1:]
    job = Job(**json.loads(fields))
    model = Path(folder, job.model)
    if not model.exists():
        save_random_model(job.model, model)
        torch.cuda.empty_cache()
    measured = importlib.import_module(f"{__package__}.{side}").measure(job, model, os.cpu_count() or 1)
    if torch.cuda.is_available():
        measured["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 1)
    Path(result).write_text(json.dumps(measured))
