"""The steps of a round that are not stages. Each can be repeated, so a round that was killed is simply run again.

A round counts once it is committed, and is finished once it is tagged.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ...config.files import CLUSTER_FILE, PARAMS_FILE, Settings
from ...config.params import ROLLOUT_PAIRS, Params
from ...config.round import ROUND_FILE
from ...config.yaml_files import read_yaml, write_yaml
from ...datasets.prepared import PreparedSplit
from ...errors import InputError
from ...rounds import history
from ...rounds.history import SFT, Choice, Outcome, name_of, outcome_path, read_outcomes, standing, tag_of
from ...rounds.human_review import stop_waiting
from ...rounds.prompts import digest, fresh_rows, used_prompts
from ...stage_inputs.model_locations import SFT_MODEL
from ...stage_inputs.snapshots import JUDGED_PAIRS, PPO_ROUND, RATINGS, read_snapshot, write_snapshot
from ...storage.lineage import record_id
from ..dvc import versioning
from ..dvc.repository import locked_outputs
from ..git import commit_only, commit_that_added, git, identity, match_head, tags
from ..inputs.links import LINKS

PARENT, CHAMPION = "models/parent", "models/champion"
_OWN_FILES = (
    *(PARAMS_FILE, CLUSTER_FILE, ROUND_FILE, LINKS, history.FOLDER, f"{PARENT}.dvc", f"{CHAMPION}.dvc"),
    *("dvc.yaml", "dvc.lock", "prefect.yaml", ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore"),
)


def _own_files(root: Path) -> list[str]:
    raw = versioning.raw_targets(root)
    return [*_OWN_FILES, *(f"{path}.dvc" for path in raw), *{str(Path(path).with_name(".gitignore")) for path in raw}]


def settings_digest(params: Params, judgements: Sequence[str] = ()) -> str:
    """Digest the settings and judgements that can change a round's verdict."""
    unused: dict[str, Any] = {"feedback": True, "rounds": {"stop_after_rejections"}}
    if params.rounds.candidate != "ppo":
        unused["ppo"] = True
    values = params.model_dump(mode="json", exclude=unused)
    return digest(to_json(values).decode() + "".join(judgements))


def inputs_digest(root: Path, params: Params) -> str:
    return settings_digest(params, [*read_snapshot(root, JUDGED_PAIRS), *read_snapshot(root, RATINGS)])


def unfinished_round(root: Path) -> Outcome | None:
    """Return the last round if it is committed but not tagged. One that was judged but not committed is deleted."""
    outcomes = read_outcomes(root)
    if not outcomes or tag_of(outcomes[-1].number) in tags(root):
        return None
    if commit_that_added(root, outcome_path(outcomes[-1].number)):
        return outcomes[-1]
    shutil.rmtree(root / history.FOLDER / tag_of(outcomes[-1].number))
    return None


def check_round(root: Path, settings: Settings) -> list[str]:
    """Check now for what would otherwise stop the round only after its training. Returns warnings."""
    rounds = settings.params.rounds
    if rounds.candidate == "ppo" and not settings.params.runs_ppo:
        raise InputError("rounds.candidate is ppo, but with reward.from: none that stage trains nothing.")
    if rounds.candidate == "dpo" and settings.params.dpo.pairs != ROLLOUT_PAIRS:
        raise InputError(f"A round trains on answers that it samples, so dpo.pairs has to be {ROLLOUT_PAIRS}.")
    if (tag := tag_of(standing(root).next_number)) in tags(root):
        raise InputError(f"The tag {tag} exists, but not in this checkout's past. Switch to the branch that has it.")
    versioning.probe_remote(root)
    if remote := settings.cluster.git_remote:
        if remote not in git(root, "remote").splitlines():
            raise InputError(f"git_remote: git has no remote named {remote}.")
        git(root, "ls-remote", "--heads", "--", remote)
    linked = {path.resolve() for path in (root / LINKS).rglob("*") if path.is_symlink()}
    inside = sorted(str(path.relative_to(root)) for path in linked if path.is_relative_to(root))
    ignored = "A round of DPO samples single answers. For episodes of ppo.environment, set rounds.candidate to ppo."
    return [ignored] * bool(rounds.candidate == "dpo" and settings.params.ppo.environment) + [
        f"{path} is an input that is not committed, so a clone at this round's tag will not have it as it is now."
        for path in inside
        if git(root, "status", "--porcelain", "--", path, f"{path}.dvc")
    ]


def require_start(root: Path, params: Params) -> None:
    """Refuse RL from the champion while there is none."""
    if params.ppo.start == "champion" and not (root / CHAMPION).exists():
        remedy = f"`dvc pull {CHAMPION}` fetches it" if standing(root).model else "`rlhf round` has to promote one"
        raise InputError(f"ppo.start is champion, but {CHAMPION} is missing. {remedy}.")


def too_many_rejections(root: Path, params: Params) -> str | None:
    limit = params.rounds.stop_after_rejections
    last = standing(root).rejected[-limit:]
    if len(last) < limit or any(outcome.settings != inputs_digest(root, params) for outcome in last):
        return None
    return (
        f"{limit} in a row did not pass the gate (rounds.stop_after_rejections). {tag_of(last[-1].number)} was "
        f"{last[-1].verdict}. To go on, change a setting, add judgements, or roll back."
    )


def too_few_prompts(root: Path, params: Params) -> str | None:
    now = standing(root)
    if params.rounds.candidate != "dpo" or not (used := used_prompts(root, now.first, now.next_number)):
        return None
    left = len(fresh_rows(PreparedSplit(root / "data/prepared/prompts", "train"), used, params.seed))
    if left >= params.rollout.prompts:
        return None
    return (
        f"The prompts have run out: {left} are fresh, and a round takes {params.rollout.prompts} (rollout.prompts). "
        "To go on, add prompts to data/raw/prompts."
    )


def sft_has_changed(root: Path) -> str | None:
    if standing(root).sft in (None, record_id(root / SFT_MODEL)):
        return None
    return f"The SFT model is not the one that the earlier rounds started from. {history.NEW_LINE}"


def begin_round(root: Path, params: Params) -> int:
    """Point the stages at the next round, and return its number."""
    now, document = standing(root), read_yaml(root / ROUND_FILE)
    # Before the first promotion the champion is the SFT model, and only RL needs it under this name.
    first = locked_outputs(root, "sft")[SFT_MODEL] if params.ppo.start == "champion" else None
    versioning.pin(root, CHAMPION, now.model or first)
    versioning.pin(root, PARENT, None if now.champion == SFT else now.model)
    used = used_prompts(root, now.first, now.next_number)
    document["round"].update(
        number=now.next_number,
        parent=SFT_MODEL if now.champion == SFT else PARENT,
        sft=None if now.champion == SFT else now.sft,
        first=now.first,
        used=digest(" ".join(sorted(used))) if used else None,
    )
    write_yaml(root / ROUND_FILE, document)
    rival = [str(now.next_number), record_id(root / document["round"]["parent"])]
    write_snapshot(root, PPO_ROUND, rival if params.rounds.candidate == "ppo" else [])
    return now.next_number


def commit_round(root: Path, outcome: Outcome) -> None:
    if model := standing(root).model:
        versioning.pin(root, CHAMPION, model)
    subject = f"{'Promote' if outcome.promoted else 'Reject'} {tag_of(outcome.number)}"
    findings = "\n".join(check.line for check in outcome.checks)
    commit_only(root, _own_files(root), versioning.raw_targets(root), f"{subject}\n\n{findings}")
    stop_waiting(root)


def _commit_of(root: Path, outcome: Outcome) -> str:
    return str(commit_that_added(root, outcome_path(outcome.number)))


def push_round(root: Path, outcome: Outcome) -> None:
    versioning.push(root, _commit_of(root, outcome))


def tag_round(root: Path, outcome: Outcome) -> None:
    commit = _commit_of(root, outcome)
    if commit == git(root, "rev-parse", "HEAD"):
        # In case the commit was the last thing that a killed round did.
        match_head(root, [*_own_files(root), *versioning.raw_targets(root)])
    git(root, *identity(root), "tag", "--annotate", "--message", outcome.verdict, tag_of(outcome.number), commit)


def push_commits(root: Path, remote: str) -> None:
    git(root, "push", "--quiet", "--follow-tags", "--", remote, "HEAD")


def choose_champion(root: Path, number: int, new_line: bool = False) -> None:
    """Roll back to a round, whether it was promoted or not, or to the SFT model."""
    unfinished_round(root)
    stop_waiting(root)
    outcomes = {outcome.number: outcome for outcome in read_outcomes(root)}
    if not outcomes:
        raise InputError("There has been no round yet. `rlhf round` runs one.")
    if number == SFT:
        if not (root / SFT_MODEL).exists():
            raise InputError(f"{SFT_MODEL} is missing. `dvc pull {SFT_MODEL}` or `rlhf run sft` brings it back.")
        model, sft = locked_outputs(root, "sft")[SFT_MODEL], record_id(root / SFT_MODEL)
    elif number in outcomes:
        model, sft = outcomes[number].model, outcomes[number].sft
    else:
        raise InputError(f"There is no {tag_of(number)}. The last round is {tag_of(max(outcomes))}.")
    try:
        versioning.pin(root, CHAMPION, model)
    except InputError:
        versioning.pin(root, CHAMPION, standing(root).model)
        raise
    history.add_choice(root, Choice(after=max(outcomes), champion=number, model=model, sft=sft, new_line=new_line))
    message = "Start a new line of rounds" if new_line else f"Roll back to {name_of(number)}"
    commit_only(root, [history.CHOICES, f"{CHAMPION}.dvc"], [], message)
