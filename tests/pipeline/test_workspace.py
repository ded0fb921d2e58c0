import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from workspace_kit import command

import rlhf_flows
from rlhf_core.config.files import load_settings
from rlhf_core.config.params import Params
from rlhf_core.config.yaml_files import read_yaml
from rlhf_core.errors import InputError
from rlhf_core.models.files import ModelSource, find_model
from rlhf_core.stages.table import STAGES
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_core.workspace.inputs.links import refresh_links
from rlhf_core.workspace.scaffold import EXAMPLE, mixed_with_example

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    command(
        folder,
        "rlhf",
        "init",
        "new",
        "--set",
        "ppo.steps=3",
        "--set",
        "roles.policy.workers=2",
        environment={"HOME": str(folder)},
    )
    return folder / "new"


def test_init_writes_every_setting_to_the_file_that_owns_it_and_commits_with_no_git_identity(example):
    settings = load_settings(example)
    assert (settings.params.ppo.steps, settings.cluster.roles.policy.workers) == (3, 2)
    assert read_yaml(example / "params.yaml") == settings.params.model_dump(mode="json")
    assert command(example, "git", "status", "--short") == ""
    assert sum(path.stat().st_size for path in example.glob("data/raw/*/*.jsonl")) in range(10**5, 10**6)


def test_a_blank_workspace_has_no_data_and_no_judge_and_keeps_what_the_folder_held(tmp_path):
    assert load_settings(rlhf_flows.init(tmp_path / "blank", blank=True)).params == Params()
    assert not list((tmp_path / "blank").glob("data/raw/*/[!.]*"))
    (tmp_path / "held").mkdir()
    (tmp_path / "held/params.yaml").write_text("ppo: {steps: 7}  # mine\n")
    (tmp_path / "held/cluster.yaml").write_text("")
    assert load_settings(rlhf_flows.init(tmp_path / "held")).params.ppo.steps == 7
    assert "# mine" in (tmp_path / "held/params.yaml").read_text()
    with pytest.raises(InputError, match="already holds"):
        rlhf_flows.init(tmp_path / "held")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--set", "ppo.stepz=3"], "unknown key ppo.stepz. Did you mean ppo.steps?"),
        (["run", "--set", "seed=1", "--set", "sft.batch_size=0"], "sft.batch_size is 0"),
        (["run", "rewad"], "Did you mean reward?"),
        (["stage", "ppo"], "ppo needs data/prepared/prompts, which is missing"),
        (["init", "other", "--set", "precision=fp8"], "precision is 'fp8'"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(example, arguments, message):
    output = command(example, "rlhf", *arguments, expect=2)
    assert message in output and output.count("error:") == 1
    assert command(example, "git", "status", "--short") == ""


def test_the_graph_is_dvcs(example):
    assert list(stages_up_to(example, [])) == list(STAGES)
    assert list(stages_up_to(example, ["dpo"])) == ["prepare", "sft", "reward", "rollout", "dpo"]


def test_each_block_of_params_is_tracked_by_a_stage_and_the_repositorys_graph_is_the_tables(example):
    tracked = {key for stage in STAGES.values() for key in stage.settings}
    assert set(Params.model_fields) - tracked == {"format", "rounds", "feedback"} and "rounds.reference" in tracked
    assert (REPOSITORY / "dvc.yaml").read_text() == (example / "dvc.yaml").read_text()


def test_a_stages_output_cannot_be_named_as_an_input(tmp_path):
    (tmp_path / "models/dpo").mkdir(parents=True)
    with pytest.raises(InputError, match="stages write there"):
        refresh_links(tmp_path, Params.model_validate({"sft": {"from": "models/dpo"}}))


def test_example_data_beside_the_users_own_is_noticed(tmp_path):
    (folder := tmp_path / "data/raw/sft").mkdir(parents=True)
    (folder / "sft.jsonl").write_bytes((EXAMPLE / "sft.jsonl").read_bytes())
    assert mixed_with_example(tmp_path) == []
    (folder / "mine.csv").touch()
    assert mixed_with_example(tmp_path) == ["data/raw/sft/sft.jsonl"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no config.json"),
        ({"adapter_config.json": "{}"}, "only a LoRA adapter"),
        ({"config.json": "{}"}, "no model.safetensors"),
        ({"config.json": "{}", "model.safetensors": "cut short"}, "model.safetensors is damaged"),
        ({"config.json": "{}", "model.safetensors.index.json": '{"weight_map": {"a": "b"}}'}, "b is missing"),
    ],
)
def test_a_model_that_cannot_be_loaded_is_named_with_the_reason(tmp_path, files, message):
    (tmp_path / "model").mkdir()
    for name, text in files.items():
        (tmp_path / "model" / name).write_text(text)
    with pytest.raises(InputError, match=f"model.name: cannot load model: .*{message}"):
        find_model(tmp_path, ModelSource("model.name", "model"))


def test_the_version(tmp_path):
    assert command(tmp_path, "rlhf", "--version").strip() == rlhf_flows.__version__


def test_help_imports_nothing_heavy():
    script = "import sys, rlhf_flows.cli; rlhf_flows.cli.build_app();"
    script += "print({'torch', 'prefect', 'ray', 'dvc', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_wheel_holds_every_module_and_makes_a_workspace(tmp_path):
    listed = command(
        REPOSITORY, "git", "ls-files", "-co", "--exclude-standard", "flows", "rlhf_core", "recipes"
    ).splitlines()
    sources = [name for name in listed if (REPOSITORY / name).exists()]
    command(tmp_path, sys.executable, "-m", "build", "--no-isolation", "--outdir", ".", str(REPOSITORY))
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        prefixes = {"flows": "rlhf_", "recipes": "rlhf_core/", "rlhf_core": ""}
        assert {prefixes[name.partition("/")[0]] + name for name in sources} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    script = "import rlhf_flows; rlhf_flows.init('new'); print(rlhf_flows.__file__)"
    script += "; rlhf_flows.init('mix', recipe='mix')"
    output = command(tmp_path, sys.executable, "-c", script, environment={"PYTHONPATH": str(tmp_path / "site")})
    assert (tmp_path / "mix/data/raw/prompts/counting.jsonl").exists()
    assert output.startswith(str(tmp_path / "site")) and (tmp_path / "new/data/raw/sft/sft.jsonl").exists()
