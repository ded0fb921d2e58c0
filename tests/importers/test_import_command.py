"""`rlhf import` as it is used: files in, files and a report out."""

import codecs
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError
from rlhf_core.importers.translation import translate
from rlhf_flows.commands.importing import import_script

SFT = "deepspeed --num_gpus 2 --module openrlhf.cli.train_sft \\\n  --pretrain modèle \\\n  --max_len 300\n"
PPO = "python -m openrlhf.cli.train_ppo_ray --pretrain org/policy "
SECRET = "made0up0secret0value"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(content):
        Path("job.sh").write_bytes(content if isinstance(content, bytes) else content.encode())
        import_script(Path("job.sh"))
        return capsys.readouterr().out

    return run


def written():
    return Path("params.yaml").read_text() + Path("cluster.yaml").read_text()


def test_the_installed_command(tmp_path):
    command = [str(Path(sys.executable).with_name("rlhf")), "import", "-"]
    script = "touch ran $(touch ran)\n" + PPO + "--reward_pretrain ${RM} --flash_attn --max_len `touch ran`"
    done = subprocess.run(command, input=script, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cluster.yaml", "params.yaml"]
    assert re.search(r"\$RM +--reward_pretrain -> reward.from", done.stdout)
    assert "--flash_attn" in done.stdout
    assert "rlhf plan ppo --set reward.from=..." in done.stdout
    refused = subprocess.run(command, input="ls", cwd=tmp_path, capture_output=True, text=True, check=False)
    assert refused.returncode == 2
    assert refused.stderr.startswith("error: standard input: found no training command")


def test_earlier_settings_are_kept_and_not_built_on(run):
    earlier = "# mine\nsft: {learning_rate: 0.5}\nppo: {steps: 3}\n"
    Path("params.yaml").write_text(earlier)
    assert "params.yaml.bak" in run(SFT)
    first = Path("params.yaml").read_text()
    assert load_settings(Path()).params.ppo.steps != 3
    assert "params.yaml.bak1 and cluster.yaml.bak1" in run(PPO)
    assert (Path("params.yaml.bak").read_text(), Path("params.yaml.bak1").read_text()) == (earlier, first)


@pytest.mark.parametrize(
    "saved",
    [
        SFT.replace("\n", "\r\n").encode("utf-8-sig"),
        SFT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + SFT.encode("utf-16-be"),
        SFT.encode("utf-16-le"),
        SFT.replace("\\\n", "\\  \n").replace(" 300", "\xa0300").encode(),
        f"It didn't work:\n```sh\n{SFT}```\n".encode(),
    ],
    ids=["bom", "utf-16", "utf-16 big-endian", "utf-16 without a mark", "stray spaces", "markdown"],
)
def test_scripts_as_they_are_really_saved(run, saved):
    run(SFT)
    clean = written()
    run(saved)
    assert written() == clean
    assert "modèle" in clean


def test_a_comment_in_a_legacy_encoding(run):
    run(("# Модель обучается на двух картах, размер пакета не менять\n" + PPO).encode("cp1251"))
    assert load_settings(Path()).params.model.name == "org/policy"


def test_files_are_found_above_the_script(tmp_path, monkeypatch):
    (tmp_path / "theirs/examples").mkdir(parents=True)
    (tmp_path / "theirs/examples/run.sh").write_text("llamafactory-cli train examples/job.yaml")
    (tmp_path / "theirs/examples/job.yaml").write_text("model_name_or_path: org/base\r\n", encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    import_script(Path("theirs/examples/run.sh"))
    assert load_settings(tmp_path).params.model.name == "org/base"


@pytest.mark.parametrize(
    "script", [PPO + "--pretrain ${ROOT}/m --reward_pretrain '${RM}' --prompt_data $P", "model_name_or_path: ${ROOT}/m"]
)
def test_open_variables_are_valid_settings_that_dvc_leaves_alone(run, script):
    run(script)
    assert "${" not in written()
    assert load_settings(Path()).params.model.name == "<ROOT>/m"


@pytest.mark.parametrize(
    "script",
    [
        PPO + f"--use_wandb {SECRET} --unknown={SECRET} --bf16 {SECRET}",
        PPO + f"--logger.wandb.key={SECRET} --use_wandb <{SECRET}>",
        f"export HF_TOKEN={SECRET}\nwandb login {SECRET}\nOTHER={SECRET} " + PPO,
        f"""ray job submit --runtime-env-json='{{"env_vars": {{"X": "{SECRET}"}}}}' -- """ + PPO,
        f"API_KEY={SECRET}\n" + PPO + "--remote_rm_url https://scorer/$API_KEY/score",
        PPO + f"--remote_rm_url https://scorer/hf_{SECRET}/score",
        f"model_name_or_path: org/base\nhf_hub_token: {SECRET}\nswanlab_api_key: {SECRET}\n",
    ],
)
def test_no_token_is_stored_or_printed(run, script):
    assert SECRET not in run(script) + written()


def test_a_url_keeps_a_harmless_query():
    url = "https://scorer:5000/score?model=small"
    assert translate(f"{PPO} --remote_rm_url '{url}'").changes["reward.from"] == url


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "empty"),
        (b"PK\x03\x04\0\0\0", "not a text file"),
        (b"#" * (1 << 20) + b"\n", "larger than 1 MiB"),
        ("echo " + PPO, "no training command"),
        ("python train.py --epochs 3", "no training command"),
        ("python -m openrlhf.cli.train_kto --pretrain m", "train_kto has no counterpart"),
        ("python -m openrlhf.cli.train_sft --max_len 9", "no --pretrain"),
        (PPO + f"--zero_stage {SECRET}", "--zero_stage takes a number"),
        (PPO + f"--remote_rm_url https://scorer/score?key={SECRET}", "--remote_rm_url: a URL may hold no credentials"),
        (PPO + f"--remote_rm_url https://user:a,{SECRET}@scorer/score?a=1,{SECRET}", "no credentials"),
        (PPO + f"--prompt_data s3://id:with/{SECRET}@bucket/rows.jsonl", "--prompt_data: a URL may hold no"),
        ("model_name_or_path: m\nx: " + "[" * 100, "limit of 64 levels"),
        ("model_name_or_path: m\nx: &x " + "x" * 5000 + "\ny: [" + "*x," * 50 + "]", "aliases repeat more than"),
        (PPO + "--zero_stage 7", "Check --zero_stage"),
        (PPO + "--train_batch_size 0", "--train_batch_size must be 1 or more"),
        (PPO + "--seed --bf16", "--seed has no value"),
        (PPO + "--advantage_estimator rloo --n_samples_per_prompt 1", "--n_samples_per_prompt"),
        ("llamafactory-cli train absent.yaml", "absent.yaml, which was not found"),
        ("model_name_or_path: m\nstage: pt", "stage pt has no counterpart"),
        ("model_name_or_path: m\ntemplate: qwen\nfinetuning_type: lora", "does not train"),
        ("model_name_or_path: m\ndo_predict: true", "does not train"),
        (f"model_name_or_path: m\nhf_hub_token: [{SECRET}\n", "not valid YAML or JSON at line"),
        ("a " + "$(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_bad_input_names_its_cause_and_writes_nothing(run, content, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as refusal:
        run(content)
    assert SECRET not in str(refusal.value)
    assert [path.name for path in Path().iterdir()] == ["job.sh"]


@pytest.mark.parametrize("name", ["absent.sh", "."])
def test_a_path_that_is_no_file(run, name):
    with pytest.raises(InputError, match=r"cannot be read|is a folder"):
        import_script(Path(name))


STARTS = [PPO, "deepspeed main.py --actor_model_name_or_path m ", "lmf train --model_name_or_path m --stage ppo "]
SIGNS = "\"'`\\#;|&(){}<>[]=,@$\n"
WORDS = """if then fi case esac for do done function eval read $A ${A:- $(( <<EOF EOF A= -1 0 1e99 nan 0.5 None
--zero_stage --max_samples --num_train_epochs --max_len --deepspeed --dataset --reward_clip_range"""
PIECES = [*SIGNS, *WORDS.split()]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(STARTS), st.lists(st.sampled_from(PIECES), max_size=10), st.sampled_from(["", " "]))
def test_any_text_gives_settings_or_a_refusal(start, pieces, gap):
    try:
        assert translate(start + gap.join(pieces)).changes["model.name"]
    except InputError as refusal:
        assert str(refusal)


PYTHON = "from trl import GRPOTrainer\n\nfor seed in range(3):\n    GRPOTrainer(model='m').train()\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("grpo.py", PYTHON, "is a Python script, not a launch script.*rlhf init"),
        ("broken.PY", "print 'a'", "is a Python script"),
        ("train", PYTHON, "is a Python script"),
        ("train", "#!/usr/bin/env python3\nprint 'a'", "is a Python script"),
        ("grpo.ipynb", "{}", "is a notebook"),
        ("grpo.json", '{"cells": [], "nbformat": 4}', "is a notebook"),
        ("rows.csv", "prompt\nIt's", "is a data file.*rlhf data show"),
        ("rows.json", '[{"prompt": "a"}]', "is a data file"),
        ("rl.toml", "[model]", "settings file of another program.*rlhf init"),
        ("notes.txt", "It's a note", "as a shell script.*`rlhf import` reads"),
        ("blob", "\0\1\2\0\0\3\0", "not a text file.*`rlhf import` reads"),
    ],
)
def test_a_file_of_another_kind_is_refused_by_its_name(tmp_path, monkeypatch, name, content, message):
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        import_script(Path(name))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_and_a_url_are_not_imported(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        import_script(tmp_path)
    with pytest.raises(InputError, match="Download it"):
        import_script(Path("https://example.invalid/train.sh"))
