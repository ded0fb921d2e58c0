"""Libraries' private names are used only in the modules that are read again when a library is upgraded.

A name counts as a library's if it starts with `_` or with DeepSpeed's `ds_`, and the project defines it nowhere. That
misses an internal with a public-looking name, and one that is spelt like a private name of ours.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ALLOWED = (
    "rlhf_core/runtime/patches/",
    "rlhf_core/workers/sync/vllm_backend.py",
    "rlhf_core/workspace/dvc/",
    "flows/serving.py",  # Prefect
    # The planner replaces torch's operations, and the attention of transformers, to measure a model with no memory.
    "rlhf_core/planner/measure/",
)
#: Of Python itself: named tuples, and ending a forked process.
STANDARD_LIBRARY = {"_asdict", "_fields", "_replace", "_exit", "_run_exitfuncs", "_shutdown"}
PRIVATE = re.compile(r"_[A-Za-z]|ds_")


def defined_names(tree):
    """The functions, classes and variables that a module defines, and the attributes that it sets on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def used_names(tree):
    """The attributes that a module reads or sets, directly or by a string, and the names that it imports."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                yield name
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
                yield name
            case ast.alias(name=path) | ast.ImportFrom(module=str(path)):
                yield from path.split(".")


def foreign_private_names(tree, ours):
    return {name for name in used_names(tree) if PRIVATE.match(name)} - ours - STANDARD_LIBRARY


def test_each_way_to_reach_a_private_name_is_found():
    tree = ast.parse(
        "import ray._private.node\n"
        "from torch.utils._pytree import _helper\n"
        "def _ours(tensor, config):\n"
        "    config._attention = getattr(tensor, 'ds_shape', tensor._base)\n"
        "    return module._ours, tensor.__class__\n"
    )
    expected = {"_private", "_pytree", "_helper", "_attention", "ds_shape", "_base"}
    assert foreign_private_names(tree, set(defined_names(tree))) == expected


def test_no_other_module_uses_a_librarys_private_name():
    trees = {}
    ours = set()
    for file in [*ROOT.glob("rlhf_core/**/*.py"), *ROOT.glob("flows/**/*.py")]:
        tree = ast.parse(file.read_text())
        trees[file.relative_to(ROOT).as_posix()] = tree
        ours.update(defined_names(tree))

    uses = {path: foreign_private_names(tree, ours) for path, tree in trees.items()}
    assert uses["rlhf_core/runtime/patches/deepspeed_internals.py"]
    assert {path: names for path, names in uses.items() if names and not path.startswith(ALLOWED)} == {}
