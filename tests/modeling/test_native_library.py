from unittest import mock

import pytest

from rlhf_core.modeling.cpu import library

build = library.build_error.__wrapped__


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    (folder := tmp_path / "sources").mkdir()
    (folder / "kernels.cpp").write_text('#define KERNEL extern "C" void\nKERNEL one(float* out) { *out = 1; }\n')
    monkeypatch.setattr(library, "SOURCES", folder)
    monkeypatch.setattr(library, "kernels", {})
    monkeypatch.setenv("RLHF_SCRATCH", str(tmp_path / "scratch space"))
    return folder


def test_the_library_is_built_again_only_for_other_sources_or_another_processor(sources, monkeypatch):
    def builds():
        with mock.patch.object(library, "beat") as beat:
            assert build() is None and list(library.kernels) == ["one"]
        return beat.called

    assert builds() and not builds()
    (sources / "more.h").write_text("\n")
    assert builds() and not builds()
    monkeypatch.setenv("CXX", "g++ -D__NEW_INSTRUCTIONS__")
    assert builds()


def test_a_library_that_was_cut_short_is_built_again(tmp_path, monkeypatch):
    with mock.patch("ctypes.CDLL", side_effect=OSError):
        assert build()
    (file,) = (tmp_path / "scratch space").iterdir()
    file.write_bytes(b"")
    assert build() is None


def test_a_compiler_that_fails_or_is_missing_gives_a_reason(sources, tmp_path, monkeypatch):
    (sources / "kernels.cpp").write_text("#include <absent.h>\n")
    assert "absent.h: No such file" in build()
    assert not library.kernels and not list((tmp_path / "scratch space").iterdir())
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in build()
