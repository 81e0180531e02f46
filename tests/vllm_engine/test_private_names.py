"""Every name of vLLM's that we use, held against the installed vLLM and against our own source.

To move to a new vLLM, install it and run this file, which starts no engine. Each failure is a place
where the plugin may need a change. Then correct private_names.yaml, and run the other tests.
"""

import ast
import inspect
import re
import tomllib
from collections import Counter
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.metadata import requires, version
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
import yaml
from packaging.requirements import Requirement
from vllm import envs

from emdash_guard.backends.vllm import launch

ROOT = Path(__file__).parents[2]
LISTED = yaml.safe_load(Path(__file__).with_name("private_names.yaml").read_text("utf-8"))
ORDINARY_TYPES = (
    str,
    bytes,
    list,
    dict,
    set,
    range,
    Counter,
    ContextVar,
    Path,
    re.Pattern,
    re.Match,
)
ORDINARY_TYPES += (np.ndarray, torch.Tensor, torch.nn.Module)
NOT_VLLMS = set(LISTED.pop("not vLLM's"))
"""Names that belong to another library, or to a class of ours that is used but not imported."""


def parameters(function):
    """Their names, order and kinds. Defaults and types are left out."""
    own = inspect.signature(function).parameters.values()
    bare = [one.replace(default=one.empty, annotation=one.empty) for one in own]
    return str(inspect.Signature([one for one in bare if one.name != "self"]))


@cache
def assigned_in(cls):
    """A class's fields, and the attributes that its methods set."""
    if not cls.__module__.startswith(("vllm", "emdash_guard")):
        return set()
    source = inspect.getsource(cls)
    return {*inspect.get_annotations(cls), *re.findall(r"\bself\.(\w+)(?=:| =|, self\.)", source)}


def members(owner):
    if inspect.isfunction(owner):
        return set(re.findall(r"\.(\w+)", inspect.getsource(owner)))
    return set(dir(owner)).union(*map(assigned_in, getattr(owner, "__mro__", ())))


@pytest.mark.parametrize("path", LISTED)
def test_vllm_still_has(path):
    owner, found = resolve_name(path), []
    for entry in LISTED[path]:
        name, is_called, _ = entry.partition("(")
        if name and name not in members(owner) and not hasattr(owner, name):
            found.append(f"nothing called {name}")
        else:
            found.append(
                name + parameters(getattr(owner, name or "", owner)) if is_called else name
            )
    assert found == LISTED[path]


@cache
def sources():
    """The plugin, and each file of the library that imports vLLM."""
    library = (ROOT / "emdash_guard").rglob("*.py")
    paths = [p for p in library if re.search(rb"^ *(from|import) vllm\b", p.read_bytes(), re.M)]
    paths += (ROOT / "plugins" / "vllm_emdash").glob("*.py")
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


def nodes(tree, *kinds):
    return (node for node in ast.walk(tree) if isinstance(node, kinds))


def imported(tree, package):
    """Each name that is imported from a package, with its module."""
    for node in nodes(tree, ast.ImportFrom):
        if node.module.partition(".")[0] == package:
            yield from ((node.module, alias.name) for alias in node.names)


def attributes(tree):
    """The attributes that are used, except those of a module such as `torch`."""
    modules = {a.asname or a.name for node in nodes(tree, ast.Import) for a in node.names}
    modules.add("nn")
    for node in nodes(tree, ast.Attribute):
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if getattr(root, "id", None) not in modules:
            yield node.attr
    for node in nodes(tree, ast.Call):
        if getattr(node.func, "id", None) in ("getattr", "hasattr"):
            yield getattr(node.args[1], "value", "")


def certainly_vllms(tree):
    """What is imported from vLLM, and the methods that our subclasses of its classes override."""
    names = {name for _, name in imported(tree, "vllm")}
    for cls in nodes(tree, ast.ClassDef):
        if {ast.unparse(base) for base in cls.bases} & {"stock", *names}:
            methods = {node.name for node in cls.body if isinstance(node, ast.FunctionDef)}
            called = set(re.findall(r"super\(\)\.(\w+)", ast.unparse(cls)))
            names |= {name for name in methods if name[0] != "_"} | called
    return names


def ours(tree):
    """What the file defines, and the members of the library's classes that it imports."""
    names = {node.name for node in nodes(tree, ast.FunctionDef)}
    for cls in nodes(tree, ast.ClassDef):
        names |= {node.target.id for node in cls.body if isinstance(node, ast.AnnAssign)}
    for node in nodes(tree, ast.Attribute):
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            names.add(node.attr)
    for module, name in imported(tree, "emdash_guard"):
        if inspect.isclass(found := getattr(import_module(module), name)):
            names |= members(found)
    return names


def listed_names():
    entries = {entry.partition("(")[0] for entries in LISTED.values() for entry in entries}
    return entries - {""}


def test_the_list_has_every_name_that_the_source_uses():
    listed = listed_names() | {path.partition(":")[2] for path in LISTED} | NOT_VLLMS
    others = set().union(*map(ours, sources().values()), *map(dir, ORDINARY_TYPES))
    missing = {
        f"{name} in {file}"
        for file, tree in sources().items()
        for name in (certainly_vllms(tree) | ({*attributes(tree)} - others)) - listed
        if isinstance(name, str) and name and not name.startswith(("emdash", "__"))
    }
    assert not missing, f"Add these to private_names.yaml: {sorted(missing)}"


def test_each_import_is_still_where_we_look_for_it():
    for tree in sources().values():
        for module, name in imported(tree, "vllm"):
            assert hasattr(import_module(module), name) or import_module(f"{module}.{name}")


def test_vllm_still_reads_the_variables_that_keep_it_on_this_machine(monkeypatch):
    monkeypatch.setattr(launch.os, "environ", {})
    ours = {name for name in launch.environment() if name.startswith("VLLM_")}
    assert ours <= envs.environment_variables.keys()


def test_the_list_has_nothing_else():
    words = set(re.findall(r"\w+", " ".join(map(ast.unparse, sources().values()))))
    assert (listed_names() | NOT_VLLMS) - words == set()


def test_vllm_can_be_installed_beside_us():
    """The tests install vLLM without its requirements, so pip never notices a conflict."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    own = map(Requirement, project["dependencies"] + project["optional-dependencies"]["vllm"])
    allowed = {requirement.name: requirement.specifier for requirement in own}
    assert version("vllm") in allowed["vllm"]
    assert launch.vllm_problem() is None
    for requirement in map(Requirement, requires("vllm")):
        if requirement.name in allowed and not requirement.marker:
            pinned = [one.version for one in requirement.specifier if one.operator == "=="]
            both = allowed[requirement.name] & requirement.specifier
            assert any(both.filter(pinned or [version(requirement.name)])), requirement
