"""Our calls against the official wheel's source. Users get that wheel, and it cannot be imported without CUDA."""

import ast
import functools
import sys
import tomllib
import types
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from rlhf_core import workers
from rlhf_core.workers.sync.link import Link
from rlhf_core.workers.sync.senders import weight_source

(WHEEL,) = Path(sys.prefix, "official").glob("vllm-*.whl")
OURS = [ast.parse(file.read_text()) for file in Path(workers.__file__).parent.rglob("*.py")]
NODES = [node for tree in OURS for node in ast.walk(tree)]
IMPORTED = {
    alias.name: node.module
    for node in NODES
    if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "vllm"
    for alias in node.names
}
#: The objects whose methods we call, by our name for each.
OBJECTS = {"self.llm": ("vllm.entrypoints.llm", "LLM"), "self.llm_engine": ("vllm.v1.engine.llm_engine", "LLMEngine")}
OBJECTS |= {name: (module, name) for name, module in IMPORTED.items() if name.endswith("Factory")}


@functools.cache
def source(module):
    with zipfile.ZipFile(WHEEL) as wheel:
        path = module.replace(".", "/")
        return wheel.read(next(name for name in (f"{path}.py", f"{path}/__init__.py") if name in wheel.NameToInfo))


@functools.cache
def definition(module, name):
    """The module that defines a name, and its definition there."""
    for node in ast.walk(ast.parse(source(module))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name and node.col_offset == 0:
            return module, node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            origin = f"{module}.{node.module}" if node.level else node.module
            return definition(origin, name) if origin.startswith("vllm") else None
    return None


def members(module, name):
    """A class's methods and fields, with those of its bases."""
    if (found := definition(module, name)) is None:
        return {}
    module, node = found
    bases = [getattr(base, "value", base) if isinstance(base, ast.Subscript) else base for base in node.bases]
    inherited = [members(module, base.id) for base in reversed(bases) if isinstance(base, ast.Name)]
    own = {x.name: x for x in node.body if isinstance(x, ast.FunctionDef)}
    own |= {x.target.id: x for x in node.body if isinstance(x, ast.AnnAssign) and "ClassVar" not in ast.unparse(x)}
    return functools.reduce(dict.__or__, [*inherited, own])


def assert_binds(function, positional, keywords, is_method=True):
    arguments = function.args
    names = [each.arg for each in [*arguments.posonlyargs, *arguments.args]][is_method:]
    required = names[: len(names) - len(arguments.defaults)]
    required += [x.arg for x, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if not default]
    assert positional <= len(names) and set(required) <= {*names[:positional], *keywords}, function.name
    assert set(keywords) <= {*names, *(each.arg for each in arguments.kwonlyargs)}, function.name


def calls():
    for node in NODES:
        if isinstance(node, ast.Call):
            yield ast.unparse(node.func), len(node.args), [keyword.arg for keyword in node.keywords if keyword.arg]


def test_the_wheel_is_the_newest_release_that_the_package_allows():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    allowed = Requirement(tomllib.loads(text)["project"]["optional-dependencies"]["vllm"][0]).specifier
    major, minor, _ = map(int, WHEEL.name.split("-")[1].split("."))
    assert f"{major}.{minor}" in allowed and f"{major}.{minor + 1}" not in allowed


@pytest.mark.parametrize("name", IMPORTED)
def test_what_we_import_exists_and_takes_our_arguments(name):
    _, node = definition(IMPORTED[name], name)
    for _, positional, keywords in [call for call in calls() if call[0] == name]:
        own = members(IMPORTED[name], name) if isinstance(node, ast.ClassDef) else {}
        if isinstance(node, ast.FunctionDef):
            assert_binds(node, positional, keywords, is_method=False)
        elif name == "LLM":  # it passes on what it does not know itself, and its memory settings come as a dictionary
            known = {x.arg for x in own["__init__"].args.kwonlyargs} | {*members("vllm.engine.arg_utils", "EngineArgs")}
            assert {*keywords, "enable_sleep_mode", "gpu_memory_utilization"} <= known
        else:
            fields = {key: x for key, x in own.items() if isinstance(x, ast.AnnAssign)}
            assert {key for key, x in fields.items() if x.value is None} <= set(keywords) <= set(fields)


def test_every_method_that_we_call_takes_our_arguments():
    checked = set()
    for target, positional, keywords in calls():
        owner, _, method = target.rpartition(".")
        if owner in OBJECTS:
            assert_binds(members(*OBJECTS[owner])[method], positional, keywords)
            checked.add(method)
    assert {"init_weight_transfer_engine", "update_weights", "sleep", "add_request", "trainer_init"} <= checked


def test_our_client_and_our_engine_have_the_methods_that_vllm_calls():
    base = "vllm.distributed.weight_transfer.base"
    engine = next(node for node in NODES if isinstance(node, ast.ClassDef) and node.name == "ChannelEngine")
    theirs = members(IMPORTED["NCCLWeightTransferEngine"], "NCCLWeightTransferEngine")
    for ours in [node for node in engine.body if isinstance(node, ast.FunctionDef)]:
        assert_binds(ours, len(theirs[ours.name].args.args) - 1, [])
    for name, method in members(base, "VLLMWeightSyncClient").items():
        assert getattr(Link, name).__code__.co_varnames[: len(method.args.args)] == tuple(
            x.arg for x in method.args.args
        )


@pytest.mark.parametrize("official", [True, False])
def test_our_weights_are_a_weight_source_of_both_versions(official, monkeypatch):
    from vllm.distributed.weight_transfer import base

    if official:
        monkeypatch.setitem(sys.modules, "official_base", base := types.ModuleType("official_base"))
        exec(source("vllm.distributed.weight_transfer.base"), vars(base))
    ours = weight_source(base.WeightSource, base.ParamMeta, lambda: iter([("a", torch.ones(2, 3))]))
    described, tensors = (ours.metadata, ours.iter_full()) if official else (ours.metadata(), iter(ours))
    assert described == [base.ParamMeta("a", torch.float32, (2, 3))] and [name for name, _ in tensors] == ["a"]
    assert not official or (ours.implements_iter_full() and ours.owned_names(1) == ["a"])
