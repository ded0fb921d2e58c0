"""Gives the host a folder of its own for each model that it serves, which rounds and clean-ups leave alone."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..config.files import Settings
from ..config.hardware import NodeSpec
from ..datasets.render.renderer import Renderer, load_tokenizer
from ..environments.dialogue import Dialogue
from ..errors import InputError
from ..models.files import ModelSource, find_model, weight_files
from ..models.given_models import require_language_model
from ..models.remote_code import consent_to_code
from ..storage.journal import is_locked, workspace_lock
from ..storage.links import link_or_copy
from ..workspace.experiments.stored_models import StoredModel
from ..workspace.model_hashes import model_files
from ..workspace.model_names import open_model
from .champion import Champion
from .sizing import EnginePlan, plan_engine

_LOCK = "host"
_LOCK_SECONDS = 60.0

#: Each file's size and time of change, by its name.
Stamps = dict[str, tuple[int, int]]


def _stamps(folder: Path) -> Stamps:
    statuses = {file.name: file.stat() for file in model_files(folder)}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in statuses.items()}


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model that is ready to be loaded."""

    #: What its replies call it.
    name: str
    folder: Path
    dialogue: Dialogue
    #: The characters of its longest token.
    longest_token: int
    plan: EnginePlan
    stamps: Stamps

    def require_unchanged(self) -> None:
        """Refuse to load weights that were written over since the model was opened. They are links to the originals."""
        if _stamps(self.folder) != self.stamps:
            raise InputError(f"The files of {self.name} have been written over since the host opened them.")

    def discard(self) -> None:
        """Delete the host's folder of the model."""
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def own_folder(parent: Path) -> Iterator[Path]:
    """Make a folder for this host's models that lasts for the block, and delete those of hosts that were killed."""
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with workspace_lock(parent, _LOCK, wait=_LOCK_SECONDS):
            for other in parent.glob("host-*"):
                if not is_locked(other, _LOCK):
                    shutil.rmtree(other, ignore_errors=True)
            folder = Path(tempfile.mkdtemp(prefix="host-", dir=parent))
            stack.enter_context(workspace_lock(folder, _LOCK))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def _snapshot(source: Path, target: Path, name: str) -> None:
    """Link a model's weights into `target`, and copy its small files."""
    find_model(source, ModelSource("MODEL", str(source)))  # raises if its weights are missing or damaged
    before = _stamps(source)
    weights = weight_files(source)
    for file in model_files(source):
        if file in weights:
            link_or_copy(file.resolve(), target / file.name)
        else:
            shutil.copyfile(file, target / file.name)
    if _stamps(source) != before:
        raise InputError(f"{name} was being written while the host opened it. Try again.")


@dataclass(frozen=True)
class ModelOpener:
    """Opens models for one host: it keeps their files, checks them and plans their engines."""

    #: Where the names of models are looked up.
    here: Path
    #: The host's `own_folder`.
    folder: Path
    settings: Settings
    node: NodeSpec
    context_length: int | None

    def open(self, name: str) -> ServedModel:
        """Open the model that a name means now."""
        with self._new_folder() as folder:
            with open_model(self.here, name) as found:
                _snapshot(found.folder, folder, name)
            return self._check(name, folder)

    def open_champion(self, root: Path, champion: Champion) -> ServedModel:
        """Open a champion from DVC's cache, or else from its remote."""
        if champion.md5 is None:
            return self.open(champion.name)
        with self._new_folder() as folder, tempfile.TemporaryDirectory(dir=self.folder) as links:
            StoredModel(champion.name, champion.md5, {}).link_into(root, Path(links))
            _snapshot(Path(links), folder, champion.name)
            return self._check(champion.name, folder)

    @contextmanager
    def _new_folder(self) -> Iterator[Path]:
        """Make a folder for a model. It stays unless the block fails."""
        folder = Path(tempfile.mkdtemp(prefix="model-", dir=self.folder))
        try:
            yield folder
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _check(self, name: str, folder: Path) -> ServedModel:
        consent_to_code(self.settings.cluster.trust_remote_code)
        require_language_model(folder, name)
        tokenizer = load_tokenizer(folder)
        if not tokenizer.chat_template:
            raise InputError(
                f"{name} has no chat template, so it cannot read a request's messages. Train it with "
                "model.chat_template set, or serve a chat model."
            )

        plan = plan_engine(folder, name, self.settings, self.node, self.context_length)
        longest_token = max(map(len, tokenizer.get_vocab()))
        return ServedModel(name, folder, Dialogue(Renderer(tokenizer)), longest_token, plan, _stamps(folder))
