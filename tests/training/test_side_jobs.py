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
