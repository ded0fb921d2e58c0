"""No judgement is lost, whatever git, DVC, a kill or a power cut does. The rounds here train nothing."""

import itertools
import json
import multiprocessing
import os
import random
import shutil
from pathlib import Path

import pytest
from feedback_kit import bare_workspace, counts, question, stored

import rlhf_flows
from rlhf_core.config.data import Source
from rlhf_core.config.files import load_settings
from rlhf_core.errors import RunError
from rlhf_core.feedback import adding, lines, log
from rlhf_core.feedback.events import Undo
from rlhf_core.feedback.index import open_index
from rlhf_core.rounds.history import Outcome, read_standing, tag_of, write_outcome
from rlhf_core.runtime.events import Reporter
from rlhf_core.stage_inputs.snapshots import JUDGED_PAIRS, read_snapshot
from rlhf_core.workspace.cleaning import clean
from rlhf_core.workspace.dvc import versioning
from rlhf_core.workspace.dvc.repository import open_repository
from rlhf_core.workspace.git import author_options, git, tags
from rlhf_core.workspace.inputs import judgement_recovery
from rlhf_core.workspace.inputs.judgement_recovery import recover_judgements
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots, why_not_refreshed
from rlhf_core.workspace.rounds import steps

LABELLERS = ("model-one", "model-two", "model-three")
FORK = multiprocessing.get_context("fork")
KILLED = 9


@pytest.fixture(scope="module")
def blank(tmp_path_factory):
    root = rlhf_flows.init(tmp_path_factory.mktemp("log") / "workspace", blank=True)
    git(root, "branch", "--move", "main")
    return root


@pytest.fixture
def root(blank, tmp_path):
    root = shutil.copytree(blank, tmp_path / "workspace", symlinks=True)
    with open_repository(root) as repository, repository.config.edit() as config:
        config["remote"]["shared"] = {"url": str(tmp_path / "remote")}
        config["core"]["remote"] = "shared"
    return root


@pytest.fixture
def bare(tmp_path):
    return bare_workspace(tmp_path)


def judgement(name, labeller="model-one"):
    return question(name, "good", "bad").judgement(name, labeller, (0, 1), "first")


def judge(root, *names, labeller="model-one"):
    log.write_all(root, [judgement(name, labeller) for name in names])


def standing_ones(root):
    return {each.prompt[0]["content"] for each in stored(root)}


def run_round(root):
    update_snapshots(root, load_settings(root).params)
    versioning.add_raw_data(root)
    number = read_standing(root).next_number
    untrained = {"checks": [], "metrics": {}, "model": {}, "sft": "", "settings": "", "time": ""}
    outcome = Outcome(number=number, promoted=False, parent=0, **untrained)
    (root / "rounds" / tag_of(number)).mkdir(parents=True)
    write_outcome(root, outcome)
    steps.commit_round(root, outcome)
    steps.push_round(root, outcome)
    steps.tag_round(root, outcome)
    return tag_of(number)


def pull(root):
    with open_repository(root) as repository:
        repository.pull(["data/raw.dvc"], force=True)


def check_out(root, revision):
    git(root, "checkout", "--force", revision)
    pull(root)


def clone(root, target):
    git(root, "clone", str(root), str(target))
    pull(target)
    return target


def forget_the_log(root):
    """Leave the judgements only where git and DVC have them."""
    shutil.rmtree(log.log_folder(root))


def killed_at(step, function):
    """Run `function` in a process that dies at its `step`th write to the disk. Returns whether it died."""

    def run():
        left = itertools.count(step, -1)

        def dying(real):
            return lambda *arguments: real(*arguments) if next(left) else os._exit(KILLED)

        os.fsync, shutil.copy2, Path.rename, Path.replace = map(
            dying, (os.fsync, shutil.copy2, Path.rename, Path.replace)
        )
        function()

    process = FORK.Process(target=run)
    process.start()
    process.join(60)
    assert process.exitcode in (0, KILLED)
    return process.exitcode == KILLED


class Team:
    """Does things to a workspace at random, and keeps its own account of the judgements."""

    def __init__(self, root, seed):
        self.root = root
        self.random = random.Random(seed)
        self.names = (f"judgement-{number}" for number in itertools.count())
        self.page = log.Appender(root)
        self.made = {}
        self.retracted = set()
        self.used = {}

    def expected(self):
        return {name for name, labeller in self.made.items() if labeller not in self.retracted}

    def label(self):
        name, labeller = next(self.names), self.random.choice(LABELLERS)
        self.page.append(judgement(name, labeller))
        self.made[name] = labeller

    def add_and_get_killed(self):
        names, labeller = [next(self.names) for _ in range(3)], self.random.choice(LABELLERS)
        died = killed_at(self.random.randrange(9), lambda: judge(self.root, *names, labeller=labeller))
        with open_index(self.root) as index:
            there = set(index.column("SELECT id FROM judgements")) & set(names)
        assert there == set(names) or (died and not there)
        self.made |= dict.fromkeys(there, labeller)

    def undo(self):
        if self.made:
            name = self.random.choice(sorted(self.made))
            self.page.append(Undo(labeller=self.made.pop(name), id=name))

    def retract_or_restore(self):
        if self.made:
            labeller = self.random.choice(sorted(self.made.values()))
            adding.retract(self.root, labeller, undo=labeller in self.retracted)
            self.retracted ^= {labeller}

    def round(self):
        check_out(self.root, "main")
        self.used[run_round(self.root)] = self.expected()

    def check_out_a_round(self):
        check_out(self.root, self.random.choice(sorted(self.used)))

    def git_clean(self):
        git(self.root, "clean", "-ffdx")
        pull(self.root)

    def git_stash(self):
        git(self.root, *author_options(self.root), "stash", "--all")
        git(self.root, "stash", "clear")
        git(self.root, "gc", "--prune=now")
        pull(self.root)

    def dvc_gc(self):
        pull(self.root)
        with open_repository(self.root) as repository:
            repository.gc(workspace=True)

    def rlhf_clean(self):
        clean(self.root, on_remote=True)


@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_commands_ends_with_exactly_the_judgements_that_were_made(root, tmp_path, seed):
    team = Team(root, seed)
    team.label()
    team.used[run_round(root)] = team.expected()
    steps = [team.label] * 8 + [team.add_and_get_killed] * 5 + [team.undo, team.retract_or_restore] * 3
    steps += [team.round, team.check_out_a_round, team.git_clean, team.git_stash, team.dvc_gc, team.rlhf_clean]
    team.random.shuffle(steps)
    for step in steps:
        step()
        if team.random.random() < 0.3:  # a look must not be what saves them
            assert standing_ones(root) == team.expected(), step.__name__
    team.round()
    assert standing_ones(root) == standing_ones(clone(root, tmp_path / "clone")) == team.expected() != set()
    for tag in tags(root):
        git(root, "checkout", "--force", tag)
        assert set(read_snapshot(root, JUDGED_PAIRS)) == team.used[tag]


def test_an_earlier_round_keeps_its_judgements_and_the_next_one_gets_all(root):
    judge(root, "a")
    judge(root, "b", labeller="model-two")
    first = run_round(root)
    judge(root, "c")
    adding.retract(root, "model-two")
    run_round(root)
    check_out(root, first)
    judge(root, "d")
    update_snapshots(root, params := load_settings(root).params)
    assert read_snapshot(root, JUDGED_PAIRS) == ["a"] and "earlier round" in why_not_refreshed(root, params)
    check_out(root, "main")
    run_round(root)
    assert read_snapshot(root, JUDGED_PAIRS) == ["a", "c", "d"]


def test_a_merge_of_two_clones_has_the_judgements_of_both_whichever_side_it_takes(root, tmp_path):
    judge(root, "both")
    run_round(root)
    other = clone(root, tmp_path / "clone")
    for each, name in ((root, "ours"), (other, "theirs")):
        judge(each, name)
        run_round(each)
    git(
        root,
        *author_options(root),
        "pull",
        "--no-rebase",
        "--no-tags",
        "--strategy=ours",
        "--no-edit",
        str(other),
        "main",
    )
    run_round(root)
    assert read_snapshot(root, JUDGED_PAIRS) == ["both", "ours", "theirs"]


def test_judgements_that_only_the_cache_or_the_remote_has_are_found_before_a_clean_up(root):
    judge(root, "pushed")
    run_round(root)
    for folder in (log.log_folder(root), root / log.FOLDER, root / ".dvc/cache"):
        shutil.rmtree(folder)
    with open_repository(root) as repository:
        repository.add("data/raw")
    git(root, *author_options(root), "commit", "--all", "--message", "Lose them")
    judge(root, "cached")
    with open_repository(root) as repository:
        repository.add("data/raw")
    forget_the_log(root)
    check_out(root, "main")
    assert not stored(root)
    clean(root, on_remote=False)
    assert standing_ones(root) == {"pushed", "cached"}


def test_a_remote_whose_judgements_cannot_be_read_is_not_cleaned(root, monkeypatch):
    def fail(*_):
        raise TimeoutError("no answer")

    judge(root, "pushed")
    run_round(root)
    for folder in (log.log_folder(root), root / ".dvc/cache"):
        shutil.rmtree(folder)
    monkeypatch.setattr(judgement_recovery, "_from_stores", fail)
    with pytest.raises(RunError, match="could not be read first"):
        clean(root, on_remote=True)


def test_judgements_that_were_too_new_to_read_are_found_after_an_upgrade(root, monkeypatch):
    judge(root, "a")
    versioning.add_raw_data(root)
    forget_the_log(root)
    shutil.rmtree(root / log.FOLDER)
    with monkeypatch.context() as patch:
        patch.setattr(lines, "FORMAT", 0)
        recover_judgements(root)
    assert not stored(root)
    recover_judgements(root)
    assert standing_ones(root) == {"a"}


def test_a_shared_cache_does_not_bring_in_another_projects_judgements(root, blank, tmp_path):
    judge(root, "theirs")
    run_round(root)
    ours = shutil.copytree(blank, tmp_path / "ours", symlinks=True)
    (ours / ".dvc/cache").symlink_to(root / ".dvc/cache")
    recover_judgements(ours)
    assert not stored(ours)


def test_worktrees_share_their_judgements(root, tmp_path):
    git(root, "worktree", "add", "--detach", str(tree := tmp_path / "tree"))
    judge(tree, "a")
    git(root, "worktree", "remove", "--force", str(tree))
    assert standing_ones(root) == {"a"}


def test_copied_files_join_the_log_even_under_a_name_that_is_taken(bare):
    judge(bare, "a", "b")
    (file,) = log.files_in(bare / log.FOLDER)
    file.write_text(judgement("a").model_dump_json() + "\n" + judgement("c").model_dump_json() + "\n")
    log.merge_copy(bare)
    inodes = [path.stat().st_ino for path in log.files_in(log.log_folder(bare))]
    log.merge_copy(bare)  # a file that is written anew would make the index start over
    assert [path.stat().st_ino for path in log.files_in(log.log_folder(bare))] == inodes
    judge(bare, "d")
    forget_the_log(bare)
    assert standing_ones(bare) == {"a", "b", "c", "d"} and counts(bare)["pairs"] == 4


@pytest.mark.parametrize(
    ("damage", "whole"),
    [
        (lambda a, b, c: a + b + bytes(4096), "ab"),
        (lambda a, b, c: a + b[:40] + bytes(99), "a"),
        (lambda a, b, c: a + b[:-1] + bytes(99), "ab"),
        (lambda a, b, c: a + b[:40] + bytes(99) + b[-9:] + c, "ac"),
        (lambda a, b, c: a + bytes(99) + c, "ac"),
        (lambda a, b, c: a + b[:4], "a"),
        (lambda a, b, c: bytes(99), ""),
    ],
)
@pytest.mark.parametrize("is_in_log", [True, False])
def test_the_whole_lines_of_a_damaged_file_are_read(bare, damage, whole, is_in_log):
    folder = log.log_folder(bare) if is_in_log else bare / log.FOLDER
    folder.mkdir(parents=True)
    (folder / "cut.jsonl").write_bytes(damage(*(judgement(name).model_dump_json().encode() + b"\n" for name in "abc")))
    assert standing_ones(bare) == set(whole)
    judge(bare, "d")
    assert standing_ones(bare) == {*whole, "d"}


def test_two_files_of_opposite_verdicts_that_are_added_at_once_leave_one_verdict_on_each_pair(bare):
    start = FORK.Barrier(2)

    def add(winner):
        rows = [{"prompt": f"p{n}", "answer_a": "one", "answer_b": "two", "winner": winner} for n in range(200)]
        (file := bare / f"{winner}.json").write_text(json.dumps(rows))
        start.wait()
        adding.add_file(bare, Source(kind="preference", path=str(file)), "model-one", Reporter())

    processes = [FORK.Process(target=add, args=[winner]) for winner in "ab"]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert counts(bare)["pairs"] == 200 and len({each.choice for each in stored(bare)}) == 1


def test_a_retraction_holds_against_a_restore_from_a_clock_that_is_ahead(bare, monkeypatch):
    judge(bare, "a")
    with monkeypatch.context() as patch:
        patch.setattr(adding, "now", lambda: "2999-01-01T00:00:00.000000+00:00")
        adding.retract(bare, "model-one")
        adding.retract(bare, "model-one", undo=True)
    adding.retract(bare, "model-one")
    assert not stored(bare)
