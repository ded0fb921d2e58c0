import copy
import itertools
import runpy
from pathlib import Path

import pytest

from rlhf_core.config.documents import assign
from rlhf_core.config.files import (
    build_settings,
    load_settings,
    parse_assignments,
    update_settings,
    workspace_format,
    write_settings,
)
from rlhf_core.config.params import FORMAT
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
    page = runpy.run_path(str(REPOSITORY / "scripts/settings_page.py"))["settings_page"]()
    assert (REPOSITORY / "docs/settings.md").read_text() == page, "python scripts/settings_page.py > docs/settings.md"


@pytest.mark.parametrize(
    ("others", "key", "value"),
    [
        ({}, "ppo.teacher", "org/model"),
        ({}, "sft.lora.alpha", 8),
        ({}, "dpo.lora.targets", ["q_proj"]),
        ({}, "dpo.margin", 1.0),
        ({}, "dpo.good_weight", 2.0),
        ({}, "ppo.kl_horizon", 5),
        ({}, "ppo.overlong_penalty", 2.0),
        ({}, "rounds.gate.min_people_win_rate", 0.7),
        ({"ppo.kl_penalty": False}, "ppo.kl_coef", 0.1),
        ({"ppo.algorithm": "grpo"}, "ppo.gamma", 0.9),
        ({"ppo.algorithm": "reinforce++"}, "ppo.lam", 0.9),
        ({"ppo.algorithm": "rloo"}, "ppo.value_clip", 0.5),
        ({"ppo.algorithm": "gspo"}, "ppo.clip", 0.3),
        ({"ppo.algorithm": "cispo"}, "ppo.clip_low", 0.3),
        ({"ppo.algorithm": "distill", "ppo.teacher": "org/model"}, "ppo.missing_eos_penalty", 1.0),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(others, key, value):
    build_settings(others)
    with pytest.raises(InputError, match=f"{key} is .*, but has no effect, because"):
        build_settings(others, {key: value})


def test_a_setting_that_the_users_own_function_may_read_is_taken():
    build_settings({"ppo": {"algorithm": "gspo", "advantage": "a.py:f", "loss": "a.py:g", "lam": 0.5, "clip": 0.3}})
    build_settings({"dpo": {"loss": "a.py:f", "margin": 2.0}})


@pytest.mark.parametrize(
    ("ppo", "coef"),
    [
        ({}, 0.02),
        ({"algorithm": "dr_grpo"}, 0),
        ({"algorithm": "dr_grpo", "kl_coef": 5}, 5),
        ({"algorithm": "dr_grpo", "kl_coef": 0.02}, 0.02),
        ({"algorithm": "dr_grpo", "kl_penalty": True}, 0.02),
        ({"kl_penalty": False}, 0),
    ],
)
def test_a_written_kl_coefficient_applies_to_every_algorithm(ppo, coef):
    assert build_settings({"ppo": ppo}).params.ppo.first_kl_coef == coef


def test_only_an_earlier_formats_old_defaults_are_replaced(tmp_path):
    (tmp_path / "cluster.yaml").write_text("")
    for stated, clip in (("format: 2\n", None), ("format: 3\n", 10), ("", 10)):
        (tmp_path / "params.yaml").write_text(stated + "ppo: {reward_clip: 10.0}")
        assert load_settings(tmp_path).params.ppo.reward_clip == clip


@pytest.mark.parametrize(
    "text",
    [
        "a:\n- 1\nb:\n  c:\n  - 2\n",
        "a:\n    - 1\nb:\n    # note\n    c:\n        - '2'\n",
        "a: &x\n  b: 1\nc: *x\n",
        "a: &x\n  b: 0x10\nc:\n  <<: *x\n  d: 5e-7\n",
        "a: 2024-01-01T10:00:00Z\nb: 2024-01-01 10:00:00+02:00\nc: 2024-01-01\n",
    ],
)
def test_a_file_is_written_back_with_its_own_indentation(tmp_path, text):
    (path := tmp_path / "file.yaml").write_text(text)
    write_yaml(path, read_yaml(path), indent_lists=True)
    assert path.read_text() == text


def test_each_read_gives_a_separate_document_of_the_files_present_text(tmp_path):
    path = tmp_path / "file.yaml"
    path.write_text("a: {b: 1}")
    read_yaml(path)["a"]["b"] = 2
    assert read_yaml(path) == {"a": {"b": 1}}

    path.write_text("a: {b: 3}")
    assert read_yaml(path) == {"a": {"b": 3}}


@pytest.mark.parametrize(("text", "number"), [("seed: 0", FORMAT), ('format: "2"', 2), ("format: 99\nlater: 1", 99)])
def test_the_workspaces_format(tmp_path, text, number):
    (tmp_path / "params.yaml").write_text(text)
    assert workspace_format(tmp_path) == number


def test_a_commented_setting_can_change_between_any_two_shapes(tmp_path):
    path = tmp_path / "file.yaml"
    shapes = [None, 3, [], (), ["x", "y"], [{"source": "x"}], {}, {"name": {"list": []}}]
    for before, after in itertools.permutations(shapes, 2):
        path.write_text("block:\n  key: null   # its meaning\n  other: 1\nnext:\n  one: 1\n  two: 2\n")
        for value in (before, after):
            document = read_yaml(path)
            assign(document, "block.key", copy.deepcopy(value))
            write_yaml(path, document)
        expected = [] if after == () else after
        assert read_yaml(path) == {"block": {"key": expected, "other": 1}, "next": {"one": 1, "two": 2}}
        assert "# its meaning" in path.read_text()
