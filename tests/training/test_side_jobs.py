import os

from rlhf_core.config.files import load_settings
from rlhf_core.storage.runs import WorkspaceStore, open_store
from rlhf_core.workspace.cleaning import clean
from rlhf_core.workspace.side_jobs import open_side_job


def test_a_clean_up_leaves_the_models_that_a_running_side_job_has_shared(root):
    shared = WorkspaceStore(root, open_store(root, load_settings(root).cluster)).area("models") / "one"
    (shared / "config.json").write_text("{}")
    with open_side_job(root, "generate", {}):
        clean(root, on_remote=False)
        assert shared.has_files()
    clean(root, on_remote=False)
    assert not shared.has_files()


def test_an_old_job_is_deleted_unless_it_is_the_one_that_is_resumed(tmp_path):
    homes = []
    for key in ("resumed", "abandoned"):
        with open_side_job(tmp_path, "generate", {"output": key}) as job:
            homes.append(job.home)
    for home in homes:
        home.mkdir(parents=True)
        (home / "answers").touch()
        for path in (home / "answers", home):
            os.utime(path, (0, 0))

    with open_side_job(tmp_path, "generate", {"output": "resumed"}):
        assert [(home / "answers").exists() for home in homes] == [True, False]
