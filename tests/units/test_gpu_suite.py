"""CI has no GPU, so it at least checks that the GPU tests still find what they import."""

import runpy
from pathlib import Path

import pytest

FILES = sorted((Path(__file__).parents[1] / "gpu").glob("test_*.py"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_file_of_gpu_tests_can_be_imported(file):
    assert any(name.startswith("test_") for name in runpy.run_path(str(file)))
