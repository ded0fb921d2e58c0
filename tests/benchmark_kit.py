"""Local tasks for lm-evaluation-harness, in the language of `workspace_kit`: a number, a colon, and a's and b's."""

import json

from workspace_kit import write_rows

_TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "{{number}}:",
        "doc_to_choice": "{{choices}}",
        "doc_to_target": "{{right}}",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "greedy": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{number}}: {{start}}",
        "doc_to_target": "{{letter}}",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{number}}: {{start}}",
        "doc_to_target": "{{letter}}",
        "num_fewshot": 1,
        "generation_kwargs": {"until": ["bbb", "ba"], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [
            {"name": "first", "filter": [{"function": "regex", "regex_pattern": "([ab])"}, {"function": "take_first"}]},
            {"name": "whole", "filter": [{"function": "take_first"}]},
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
}


def _item(number):
    letters = format(number * 7 % 32, "05b").replace("0", "a").replace("1", "b")
    choices = [letters, "zzqxz", "qzx"]
    choices = choices[-number % 3 :] + choices[: -number % 3]
    text = " ".join([f"{number}: {letters}"] * (1 + number % 9))
    row = {"number": number, "choices": choices, "right": choices.index(letters), "text": text}
    return row | {"start": letters[:2], "letter": letters[2]}


def write_task(root, name, kind=None, **changes):
    """Write a task file and 24 items. Returns the entry for `evaluate.benchmarks`."""
    (root / "bench").mkdir(exist_ok=True)
    write_rows(root / "bench/items.jsonl", [_item(number) for number in range(24)])
    data = {"data_files": {"test": "bench/items.jsonl"}, "cache_dir": str(root.parent / "datasets")}
    config = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    (root / f"bench/{name}.yaml").write_text(json.dumps(config | _TASKS[kind or name] | changes))
    return f"bench/{name}.yaml"
