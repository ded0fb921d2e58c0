"""`rlhf export` takes no URL for a folder."""

from pathlib import Path

import pytest
from tokenizer_kit import CHATML, tiny_tokenizer

from rlhf_core.datasets.render.renderer import load_tokenizer, save_tokenizer
from rlhf_core.errors import InputError
from rlhf_flows.commands.models import export
from rlhf_flows.exporting import _copy_files, require_local_folder


@pytest.mark.parametrize(
    ("target", "way_on"),
    [
        ("hf:/me/model", "name the repository as hf://ORG/NAME"),
        ("https://huggingface.co/me/model", "name the repository as hf://ORG/NAME"),
        ("S3://bucket", "aws s3 cp"),
        ("az://container/model", "copy that folder"),
        ("git@example.invalid:me/model", "copy that folder"),
    ],
)
def test_a_url_is_refused_and_makes_no_folder(tmp_path, monkeypatch, target, way_on):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=way_on):
        export("champion", target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["out", "/models/hf:/x", "run-12:30/model", "me@home"])
def test_a_folder_is_not_taken_for_a_url(target):
    assert require_local_folder(Path(target)) is None


def test_a_template_for_tools_is_kept_by_stages_and_by_an_export(tmp_path):
    templates = {"default": CHATML, "tool_use": "Tools. " + CHATML}
    tokenizer = tiny_tokenizer(template=templates)
    save_tokenizer(tokenizer, tmp_path / "trained")
    assert all(path.is_file() for path in (tmp_path / "trained").iterdir())
    assert load_tokenizer(tmp_path / "trained").chat_template == templates

    tokenizer.save_pretrained(tmp_path / "given")
    (tmp_path / "exported").mkdir()
    _copy_files(tmp_path / "given", tmp_path / "exported")
    assert load_tokenizer(tmp_path / "exported").chat_template == templates
