"""The releases that `pip install` may choose are releases that CI tests."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = map(Requirement, [*PROJECT["dependencies"], *PROJECT["optional-dependencies"]["vllm"]])
ALLOWED = {each.name: each.specifier for each in REQUIREMENTS}
PINS = "\n".join(file.read_text() for file in (ROOT / "constraints").glob("*.txt"))


@pytest.mark.parametrize("name", ["torch", "deepspeed", "ray", "vllm", "transformers", "peft", "prefect", "dvc"])
def test_no_later_series_is_allowed_than_the_newest_that_is_tested(name):
    newest = max(map(Version, re.findall(rf"^{name}==(\S+)$", PINS, re.MULTILINE)))
    assert newest in ALLOWED[name]
    assert f"{newest.major}.{newest.minor + 1}" not in ALLOWED[name]
    # Our patches of these two reach into code that changes within a series.
    assert (
        name not in ("torch", "deepspeed") or f"{newest.major}.{newest.minor}.{newest.micro + 1}" not in ALLOWED[name]
    )
