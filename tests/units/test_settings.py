import subprocess
import sys
from pathlib import Path

import pytest

from rlhf_core.config import later_settings
from rlhf_core.config.files import (
    build_settings,
    load_settings,
    parse_assignments,
    update_settings,
    workspace_format,
    write_settings,
)
from rlhf_core.config.later_settings import spelled_like, without_unused
from rlhf_core.config.yaml_files import read_yaml, write_yaml
from rlhf_core.errors import InputError
from rlhf_core.planner.pools import pool_sizes

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sft.learning_rte=1", "unknown key sft.learning_rte. Did you mean sft.learning_rate?"),
        ("role.policy.workers=2", "Did you mean roles.policy.workers?"),
        ("sft.epochs=true", "true and false are not values"),
        ("sft.learning_rate=.nan", "finite number"),
        ("sft=null", "must be a block"),
        ("seed", "takes key=value"),
        ("seed=[", "not a YAML value"),
        ("format=99", "params.yaml has format 99"),
        ("roles.policy.offload=[activations]", "roles.policy.offload is 'activations': input should be 'optimizer' or"),
        ("workers=auto", "Did you mean roles.policy.workers"),
        ("roles.policy.zero_stage=4", "roles.policy.zero_stage is 4: input should be 0, 1, 2 or 3, or auto"),
        ("roles.policy={zero_stage: 2, offload: [parameters]}", "needs zero_stage 3"),
        ("roles.sampler={engine: builtin, tensor_parallel: 2}", "needs engine: vllm"),
        ("ppo={algorithm: grpo, samples_per_prompt: 1}", "must be 2 or more"),
        ("ppo={algorithm: rloo, critic_warmup_steps: 1}", "has no critic"),
        ("ppo.samples_per_prompt=7", "must be a multiple"),
        ("dpo={loss: ipo, label_smoothing: 0.1}", "no meaning for loss ipo"),
        ("reward.from=none", "nothing can rank"),
    ],
)
def test_bad_settings_are_refused_in_one_line(assignment, message):
    with pytest.raises(InputError) as raised:
        build_settings(parse_assignments([assignment]))
    assert message in str(raised.value) and "\n" not in str(raised.value)


def test_a_change_keeps_comments_and_writes_left_out_settings_for_dvc(tmp_path):
    (tmp_path / "params.yaml").write_bytes(b"\xef\xbb\xbfdpo:\r\n  beta: 0.3  # tried 0.1\r\n")
    (tmp_path / "cluster.yaml").write_text("placement:   apart\n")
    update_settings(tmp_path, parse_assignments(["dpo.learning_rate=5e-7", "evaluate.judge.model=no"]))
    params = load_settings(tmp_path).params
    assert (params.dpo.beta, params.dpo.learning_rate, params.evaluate.judge.model) == (0.3, 5e-7, "no")
    assert all(text in (tmp_path / "params.yaml").read_text() for text in ("# tried 0.1", "pairs: data/rollout/pairs"))
    assert (tmp_path / "cluster.yaml").read_text() == "placement:   apart\n"


def test_written_settings_read_back_and_broken_yaml_names_its_line(tmp_path):
    settings = build_settings({"scoring.extra": [{"source": "a.py:b"}], "roles.policy.offload": ["optimizer"]})
    write_settings(tmp_path, settings)
    assert load_settings(tmp_path) == settings
    (tmp_path / "cluster.yaml").write_text("store: a\nstore: b\n")
    with pytest.raises(InputError, match=r"cluster\.yaml, line 2"):
        load_settings(tmp_path)


@pytest.mark.parametrize(
    ("placement", "sizes"),
    [
        ("shared", {"shared": 8}),
        ("paired", {"policy": 4, "critic": 2, "sampler": 8}),
        ("apart", {"policy": 4, "reference": 1, "critic": 1, "reward": 2, "sampler": 8}),
    ],
)
def test_placements(placement, sizes):
    roles = {"policy": {"workers": 4}, "reward": {"workers": 2}, "sampler": {"workers": 2, "tensor_parallel": 4}}
    cluster = build_settings({"placement": placement, "roles": roles}).cluster
    assert pool_sizes(cluster, ["policy", "critic", "reference", "reward", "sampler"]) == sizes


def test_the_settings_page_is_current():
    page = subprocess.check_output([sys.executable, REPOSITORY / "scripts/settings_page.py"], text=True)
    assert (REPOSITORY / "docs/settings.md").read_text() == page, "python scripts/settings_page.py > docs/settings.md"


def test_a_later_setting_counts_only_once_it_is_used(monkeypatch):
    later = {"ppo.extra": None, "ppo.extra.size": 1, "memo": {"size": 1}, "memo.size": 1, "data.sources.tag": None}
    monkeypatch.setattr(later_settings, "LATER_DEFAULTS", later)
    switched_on = {"ppo": {"extra": {"size": 1}}}
    assert without_unused({"ppo": {"extra": None}, "memo": {}}) == {"ppo": {}} != without_unused(switched_on)
    assert spelled_like(switched_on, {"ppo": {}}) == switched_on
    plain, written = ({"data": {"sources": [{"path": "a", **more}]}} for more in ({}, {"tag": None}))
    assert spelled_like(plain, written) == written and spelled_like(written, plain) == plain


@pytest.mark.parametrize(
    "text",
    [
        "a:\n- 1\nb:\n  c:\n  - 2\n",
        "a:\n    - 1\nb:\n    # note\n    c:\n        - '2'\n",
        "a: &x\n  b: 1\nc: *x\n",
    ],
)
def test_a_file_is_written_back_with_its_own_indentation(tmp_path, text):
    (path := tmp_path / "file.yaml").write_text(text)
    write_yaml(path, read_yaml(path), indent_lists=True)
    assert path.read_text() == text


@pytest.mark.parametrize(("text", "number"), [("seed: 0", 1), ('format: "2"', 2), ("format: 99\nlater: 1", 99)])
def test_the_workspaces_format(tmp_path, text, number):
    (tmp_path / "params.yaml").write_text(text)
    assert workspace_format(tmp_path) == number
