"""The steps around a round's stages: the checks before it, its start, its commit and tag, and rollbacks.

A round counts once it is committed, and is finished once it is tagged. Each step can be repeated, so a round that was
killed is simply run again.
"""

import shutil
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ...config.files import CLUSTER_FILE, PARAMS_FILE, Settings
from ...config.params import ROLLOUT_PAIRS, Params
from ...config.round import ROUND_FILE
from ...config.yaml_files import read_yaml, write_yaml
from ...datasets.prepared import PreparedSplit
from ...errors import InputError
from ...feedback.index import open_index
from ...feedback.thumbs import why_thumbs_are_unused
from ...rounds import history
from ...rounds.history import SFT, Choice, Outcome, name_of, outcome_path, read_outcomes, read_standing, tag_of
from ...rounds.human_review import stop_waiting
from ...rounds.prompts import PREPARED_PROMPTS, digest, round_rows, used_prompts
from ...stage_inputs.model_locations import SFT_MODEL
from ...stage_inputs.recorded_prompts import NO_RECORDED_PROMPTS, RecordedPrompts, write_recorded_prompts
from ...stage_inputs.snapshots import JUDGED_PAIRS, PPO_ROUND, RATINGS, read_snapshot, write_snapshot
from ...storage.lineage import record_id
from ..dvc import versioning
from ..dvc.repository import locked_outputs
from ..git import author_options, commit_only, commit_that_added, git, match_head, tags
from ..inputs.links import LINKS
from .given_candidate import CANDIDATE, forget_candidate

#: The model that the present round starts from. It stays as it is when the round's candidate becomes the champion.
PARENT = "models/parent"
CHAMPION = "models/champion"
#: What every round commits.
_COMMITTED_PATHS = (
    PARAMS_FILE,
    CLUSTER_FILE,
    ROUND_FILE,
    LINKS,
    history.FOLDER,
    f"{PARENT}.dvc",
    f"{CHAMPION}.dvc",
    f"{CANDIDATE}.dvc",
    "dvc.yaml",
    "dvc.lock",
    "prefect.yaml",
    ".gitignore",
    ".dvcignore",
    ".dvc/config",
    ".dvc/.gitignore",
)


def _paths_to_commit(root: Path) -> list[str]:
    """List all that a round commits, including the files by which DVC tracks the raw data."""
    raw_paths = versioning.raw_targets(root)
    pointer_files = [f"{path}.dvc" for path in raw_paths]
    ignore_files = {str(Path(path).with_name(".gitignore")) for path in raw_paths}
    return [*_COMMITTED_PATHS, *pointer_files, *ignore_files]


def inputs_digest(root: Path, params: Params) -> str:
    """Return a hash of the settings and judgements that can change a round's verdict."""
    irrelevant: dict[str, Any] = {"feedback": True, "rounds": {"stop_after_rejections"}}
    if params.rounds.candidate != "ppo":
        irrelevant["ppo"] = True
    settings = to_json(params.model_dump(mode="json", exclude=irrelevant)).decode()

    judgement_ids = [*read_snapshot(root, JUDGED_PAIRS), *read_snapshot(root, RATINGS)]
    return digest(settings + "".join(judgement_ids))


def unfinished_round(root: Path) -> Outcome | None:
    """Return the last round if it is committed but not tagged. If it was judged but not committed, delete it."""
    outcomes = read_outcomes(root)
    if not outcomes:
        return None

    last = outcomes[-1]
    if tag_of(last.number) in tags(root):
        return None
    if commit_that_added(root, outcome_path(last.number)):
        return last
    shutil.rmtree(history.round_folder(root, last.number))
    return None


def _probe_git_remote(root: Path, remote: str) -> None:
    if remote not in git(root, "remote").splitlines():
        raise InputError(f"git_remote: git has no remote named {remote}.")
    git(root, "ls-remote", "--heads", "--", remote)


def _uncommitted_inputs(root: Path) -> list[str]:
    """List the files and folders in the workspace that `data/links` points at, and that have uncommitted changes."""
    targets = {link.resolve() for link in (root / LINKS).rglob("*") if link.is_symlink()}
    paths = sorted(str(target.relative_to(root)) for target in targets if target.is_relative_to(root))
    return [path for path in paths if git(root, "status", "--porcelain", "--", path, f"{path}.dvc")]


def check_commit(root: Path, settings: Settings) -> list[str]:
    """Check that the next round can be committed, uploaded and tagged, and return any warnings."""
    tag = tag_of(read_standing(root).next_number)
    if tag in tags(root):
        raise InputError(f"The tag {tag} exists, but not in this checkout's past. Switch to the branch that has it.")

    versioning.probe_remote(root)
    if settings.cluster.git_remote:
        _probe_git_remote(root, settings.cluster.git_remote)
    return [
        f"{path} is an input that is not committed, so a clone at this round's tag will not have it as it is now."
        for path in _uncommitted_inputs(root)
    ]


def check_round(root: Path, settings: Settings) -> list[str]:
    """Check now for what would otherwise stop the round only after its training, and return any warnings."""
    params = settings.params
    candidate = params.rounds.candidate
    if candidate == "ppo" and not params.runs_ppo:
        raise InputError("rounds.candidate is ppo, but with reward.from: none that stage trains nothing.")
    if candidate == "dpo" and params.dpo.pairs != ROLLOUT_PAIRS:
        raise InputError(f"A round trains on answers that it samples, so dpo.pairs has to be {ROLLOUT_PAIRS}.")

    warnings = check_commit(root, settings)
    if candidate == "dpo" and params.ppo.has_episodes:
        key = "ppo.agent" if params.ppo.agent else "ppo.environment"
        warnings.append(f"A round of DPO samples single answers. For episodes of {key}, set rounds.candidate to ppo.")
    advice = why_thumbs_are_unused(params)
    if advice and _has_thumbs(root):
        warnings.append(advice)
    return warnings


def _has_thumbs(root: Path) -> bool:
    with open_index(root) as index:
        return any(index.count_thumbs().values())


def require_start(root: Path, params: Params) -> None:
    """Refuse to start RL from the champion while its folder is missing."""
    if params.ppo.start != "champion" or (root / CHAMPION).exists():
        return
    remedy = "`rlhf round` has to promote one"
    if read_standing(root).model:
        remedy = f"`dvc pull {CHAMPION}` fetches it"
    raise InputError(f"ppo.start is champion, but {CHAMPION} is missing. {remedy}.")


def too_many_rejections(root: Path, params: Params) -> str | None:
    """Return a reason to stop if too many rounds in a row were rejected with the present settings and judgements."""
    limit = params.rounds.stop_after_rejections
    rejected = read_standing(root).rejected[-limit:]
    if len(rejected) < limit:
        return None

    present_inputs = inputs_digest(root, params)
    if any(outcome.settings != present_inputs for outcome in rejected):
        return None

    last = rejected[-1]
    return (
        f"{limit} in a row did not pass the gate (rounds.stop_after_rejections). {tag_of(last.number)} was "
        f"{last.verdict}. To go on, change a setting, add judgements, or roll back."
    )


def too_few_prompts(root: Path, params: Params, recorded: RecordedPrompts = NO_RECORDED_PROMPTS) -> str | None:
    """Return a reason to stop if earlier rounds have left too few fresh prompts for another round of DPO."""
    current = read_standing(root)
    if params.rounds.candidate != "dpo":
        return None
    used = used_prompts(root, current.first, current.next_number)
    if not used:
        return None

    prompts = PreparedSplit(root / PREPARED_PROMPTS, "train")
    fresh = len(round_rows(prompts, used, params.seed, params.dpo_tasks, params.rollout.prompts))
    fresh += len(recorded.reply_ids)
    if fresh >= params.rollout.prompts:
        return None
    return (
        f"The prompts have run out: {fresh} are fresh, and a round takes {params.rollout.prompts} (rollout.prompts). "
        "To go on, add prompts to data/raw/prompts."
    )


def sft_has_changed(root: Path) -> str | None:
    """Return a reason to stop if the SFT model is no longer the one that this line of rounds started from."""
    line_sft = read_standing(root).sft
    present_sft = record_id(root / SFT_MODEL)
    if line_sft is None or line_sft == present_sft:
        return None
    return f"The SFT model is not the one that the earlier rounds started from. {history.NEW_LINE_ADVICE}"


def begin_round(root: Path, params: Params, recorded: RecordedPrompts = NO_RECORDED_PROMPTS) -> int:
    """Point the stages at the next round, and return its number.

    This checks out the champion, and writes `round.yaml` and the snapshots of the round and its `recorded` prompts.
    """
    current = read_standing(root)
    document = read_yaml(root / ROUND_FILE)
    versioning.track_model(root, CANDIDATE, None)  # an earlier round's, whose tag keeps it

    # Before the first promotion the champion is the SFT model, and only RL needs it under this name.
    sft_as_champion = None
    if params.ppo.start == "champion":
        sft_as_champion = locked_outputs(root, "sft")[SFT_MODEL]
    versioning.track_model(root, CHAMPION, current.model or sft_as_champion)

    if current.champion == SFT:
        versioning.track_model(root, PARENT, None)
        parent = SFT_MODEL
        sft = None
    else:
        versioning.track_model(root, PARENT, current.model)
        parent = PARENT
        sft = current.sft

    used = used_prompts(root, current.first, current.next_number)
    used_digest = digest(" ".join(sorted(used))) if used else None
    document["round"].update(number=current.next_number, parent=parent, sft=sft, first=current.first, used=used_digest)
    write_yaml(root / ROUND_FILE, document)

    parent_id = record_id(root / parent)
    if params.rounds.candidate == "ppo":
        write_snapshot(root, PPO_ROUND, [str(current.next_number), parent_id])
    else:
        write_snapshot(root, PPO_ROUND, [])
    write_recorded_prompts(root, params.rounds.candidate, recorded)
    return current.next_number


def commit_round(root: Path, outcome: Outcome) -> None:
    """Check out the champion, which may now be the round's candidate, and commit the round."""
    champion = read_standing(root).model
    if champion:
        versioning.track_model(root, CHAMPION, champion)

    verb = "Promote" if outcome.promoted else "Reject"
    findings = "\n".join(check.line for check in outcome.checks)
    message = f"{verb} {tag_of(outcome.number)}\n\n{findings}"
    commit_only(root, _paths_to_commit(root), versioning.raw_targets(root), message)
    stop_waiting(root)
    forget_candidate(root)


def _commit_of(root: Path, outcome: Outcome) -> str:
    return str(commit_that_added(root, outcome_path(outcome.number)))


def push_round(root: Path, outcome: Outcome) -> None:
    """Upload a committed round's data and models to DVC's remote."""
    versioning.push(root, _commit_of(root, outcome))


def tag_round(root: Path, outcome: Outcome) -> None:
    """Tag a round's commit, which finishes the round."""
    commit = _commit_of(root, outcome)
    if commit == git(root, "rev-parse", "HEAD"):
        # In case the commit was the last thing that a killed round did.
        match_head(root, [*_paths_to_commit(root), *versioning.raw_targets(root)])
    git(root, *author_options(root), "tag", "--annotate", "--message", outcome.verdict, tag_of(outcome.number), commit)


def push_commits(root: Path, remote: str) -> None:
    """Push the present branch and its rounds' tags to a git remote."""
    git(root, "push", "--quiet", "--follow-tags", "--", remote, "HEAD")


def choose_champion(root: Path, number: int, new_line: bool = False) -> None:
    """Make a round's model the champion, whether it was promoted or not, and commit that. `SFT` is the SFT model."""
    unfinished_round(root)  # deletes a round that was judged but not committed
    stop_waiting(root)
    forget_candidate(root)
    outcomes = {outcome.number: outcome for outcome in read_outcomes(root)}
    if not outcomes:
        raise InputError("There has been no round yet. `rlhf round` runs one.")
    last_number = max(outcomes)

    if number == SFT:
        if not (root / SFT_MODEL).exists():
            raise InputError(f"{SFT_MODEL} is missing. `dvc pull {SFT_MODEL}` or `rlhf run sft` brings it back.")
        model = locked_outputs(root, "sft")[SFT_MODEL]
        sft = record_id(root / SFT_MODEL)
    elif number in outcomes:
        model = outcomes[number].model
        sft = outcomes[number].sft
    else:
        raise InputError(f"There is no {tag_of(number)}. The last round is {tag_of(last_number)}.")

    try:
        versioning.track_model(root, CHAMPION, model)
    except InputError:  # the model cannot be fetched, so the present champion is put back
        versioning.track_model(root, CHAMPION, read_standing(root).model)
        raise

    history.add_choice(root, Choice(after=last_number, champion=number, model=model, sft=sft, new_line=new_line))
    message = "Start a new line of rounds" if new_line else f"Roll back to {name_of(number)}"
    commit_only(root, [history.CHOICES, f"{CHAMPION}.dvc"], [], message)
