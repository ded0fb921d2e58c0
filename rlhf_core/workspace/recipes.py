"""Finds the recipes that come with the package, and copies one into a new workspace.

A recipe is a folder with settings, the code that they name and perhaps a `make_data.py`. Or it is a single file that
starts a cluster, such as `slurm.sbatch`.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..config.files import PARAMS_FILE
from ..errors import InputError, RunError

_DATA_SCRIPT = "make_data.py"
_LAUNCH_SUFFIXES = (".yaml", ".sbatch")


def recipes_folder() -> Path:
    """Return the folder of the recipes. A wheel has it inside `rlhf_core`, and a clone of the repository beside it."""
    package = Path(__file__).resolve().parents[1]
    if (package / "recipes").is_dir():
        return package / "recipes"
    return package.parent / "recipes"


def known_recipes() -> dict[str, Path]:
    """Return the folder or file of each recipe, by name."""
    recipes = {}
    for path in sorted(recipes_folder().iterdir()):
        if (path / PARAMS_FILE).is_file():
            recipes[path.name] = path
        elif path.suffix in _LAUNCH_SUFFIXES:
            recipes[path.stem] = path
    return recipes


def find_recipe(name: str) -> Path:
    """Return a recipe's folder or file. An unknown name is refused with a list of the known ones."""
    recipes = known_recipes()
    if name not in recipes:
        raise InputError(f"There is no recipe `{name}`. The recipes are {', '.join(recipes)}.")
    return recipes[name]


def describe_recipe(name: str) -> str:
    """Return the comment at the top of a recipe, which says what it is and how to run it."""
    path = find_recipe(name)
    if path.is_dir():
        path = path / PARAMS_FILE

    lines = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith("#!"):
            continue
        if line != "#" and not line.startswith("# "):
            break
        lines.append(line[2:])
    return "\n".join(lines)


def _build(recipe: Path, folder: Path, with_data: bool) -> None:
    """Copy a recipe's files into an empty folder, and let its script write the data there."""
    files = [recipe]
    if recipe.is_dir():
        files = [path for path in recipe.iterdir() if path.is_file()]
    for file in files:
        shutil.copyfile(file, folder / file.name)

    if with_data and (folder / _DATA_SCRIPT).exists():
        # -B leaves no __pycache__ behind. -E keeps PYTHONSAFEPATH from hiding the script's own folder.
        command = [sys.executable, "-B", "-E", _DATA_SCRIPT]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode:
            raise RunError(f"{_DATA_SCRIPT} of the recipe {recipe.name} failed:\n{result.stderr}")


def _remove(root: Path, names: list[Path]) -> None:
    """Delete these files of `root`, and the folders that this leaves empty."""
    for name in names:
        with suppress(OSError):
            (root / name).unlink()
        for parent in name.parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


@contextmanager
def recipe_copied(name: str, root: Path, with_data: bool) -> Iterator[None]:
    """Copy a recipe into `root`, and take it out again if the block raises. No file of the user's is replaced."""
    recipe = find_recipe(name)
    is_new_folder = not root.exists()
    with tempfile.TemporaryDirectory(prefix="rlhf-") as scratch:
        built = Path(scratch)
        _build(recipe, built, with_data)
        names = [path.relative_to(built) for path in sorted(built.rglob("*")) if path.is_file()]
        for file in names:
            if (root / file).exists() or (root / file).is_symlink():
                raise InputError(f"{root} already holds {file}, which the recipe would replace. Name a new folder.")

        try:
            _copy_files(built, root, names)
            yield
        except InputError:
            _remove(root, names)
            if is_new_folder:
                with suppress(OSError):
                    root.rmdir()
            raise


def _copy_files(built: Path, root: Path, names: list[Path]) -> None:
    try:
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(built / name, root / name)
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error.strerror}.") from None
