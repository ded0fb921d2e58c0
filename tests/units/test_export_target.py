"""`rlhf export` takes no URL for a folder."""

from pathlib import Path

import pytest

from rlhf_core.errors import InputError
from rlhf_flows.commands.models import export
from rlhf_flows.exporting import require_local_folder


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
