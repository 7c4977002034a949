"""Finds the package's uses of other libraries' private APIs, and holds the list of known ones.

`python -m tests.upstream.test_private_apis` prints the list, with the files that use each name.
"""

import ast
import importlib
import inspect
import re
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "nemo_vlm"
INVENTORY = {}  # upstream's dotted name, and the test that checks it
_NEEDS = {"nemo_vlm.evaluation.lmms": "lmms_eval", "nemo_vlm.nn.decode_kernels": "triton"}

# These look private or patched, but Python documents them or they are the package's own.
_PUBLIC = {"os._exit", "sys.argv", "__getattr__", "_asdict", "_fields", "_make", "_replace"}
_PUBLIC |= {"_real", "part", "quantized", "is_adapter", "is_recomputed", "pack_mask"}


def relies_on(owner, *names):
    """Marks a test as checking `owner.name`. Its docstring must say why the package needs it."""

    def enter(test):
        assert test.__doc__, f"{test.__name__} needs a docstring that says why"
        INVENTORY.update({f"{owner}.{name}": test for name in names})
        return test

    return enter


def is_entry_for(entry, use):
    """Returns whether a use in the source matches an inventory entry.

    Where the source does not show an object's class, the use is only the end of the entry's name.
    """
    return f".{entry}".endswith(f".{use}") or (_is_private(use) and use in entry.split("."))


def users_of(entry):
    """Returns the files that use an entry. A public name is searched for by its last word."""
    found = {file for use, files in uses().items() if is_entry_for(entry, use) for file in files}
    if found or any(map(_is_private, entry.split("."))):
        return sorted(found)
    word = re.compile(rf"\b{entry.rpartition('.')[2]}\b")
    return sorted(_name(file) for file in PACKAGE.rglob("*.py") if word.search(file.read_text()))


@cache
def uses():
    """Maps each private name that the package uses, or public one that it patches, to files."""
    found = defaultdict(set)
    for file in sorted(PACKAGE.rglob("*.py")):
        module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        is_absent = module in _NEEDS and not find_spec(_NEEDS[module])
        namespace = (
            {} if is_absent else vars(importlib.import_module(module.removesuffix(".__init__")))
        )
        for use in uses_in(file.read_text(), namespace):
            found[use].add(_name(file))
    return found


def uses_in(source, namespace):
    """Returns the private or patched names in `source`, whose classes are in `namespace`."""
    tree = ast.parse(source)
    imported, defined = _imports(tree), set(_defined_in(tree))
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Name):
            root, *rest = ast.unparse(node).split(".")
            is_written = not isinstance(node.ctx, ast.Load)
            if root in imported and all(map(str.isidentifier, rest)):
                path = [*imported[root].split("."), *rest]
                if node not in inner and (any(map(_is_private, path)) or (is_written and rest)):
                    found.add(".".join(path))
            elif is_written and rest[-1:] == ["__class__"]:
                found.add("__class__")
            elif root == "self" and len(rest) == 1:
                continue  # `_in_subclass` judges these
            elif rest and _is_private(rest[-1]) and rest[-1] not in defined:
                found.add(rest[-1])
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            if _is_namespace(node.value) and isinstance(node.slice, ast.Constant):
                found.add(node.slice.value)
        elif isinstance(node, ast.Call):
            found |= _in_call(node, imported, defined)
        elif isinstance(node, ast.ClassDef) and node.name in namespace:
            found |= _in_subclass(node, namespace[node.name])
    return found - _PUBLIC


def _defined_in(tree):
    """Yields the functions, classes, fields and attributes of `self` that a module defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield ast.unparse(node).removeprefix("self.")


def _imports(tree):
    """Maps each name that was imported from another library to its full dotted name."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
        elif isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
    return {name: path for name, path in names.items() if not path.startswith(PACKAGE.name)}


def _in_call(call, imported, defined):
    """Returns a call's uses: private keywords, `getattr` and the like, and `vars(x).update`."""
    function, keywords = call.func, {keyword.arg for keyword in call.keywords if keyword.arg}
    if getattr(function, "attr", "") == "update" and _is_namespace(function.value):
        return keywords
    found = {name for name in keywords - defined if _is_private(name)}
    if getattr(function, "id", "") in ("getattr", "hasattr", "setattr", "delattr"):
        name = getattr(call.args[1], "value", None)
        patches = function.id == "setattr" and ast.unparse(call.args[0]).split(".")[0] in imported
        if isinstance(name, str) and (patches or (_is_private(name) and name not in defined)):
            found.add(name)
    return found


def _in_subclass(node, cls):
    """Returns the private members of library bases that a class uses or overrides."""
    bases = [base for base in cls.__mro__ if not base.__module__.startswith(PACKAGE.name)]
    methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
    touched = methods | set(re.findall(r"\bself\.(\w+)", ast.unparse(node)))
    found = set()
    for base in (base for base in bases if base is not cls):
        found |= {name for name in touched & _members(base) if _is_private(name)}
        if base in cls.__bases__ and _is_private(base.__name__):
            overridden = methods & set(dir(base)) - {"__init__"}
            found |= {f"{base.__name__}.{name}" for name in overridden}
    return found


@cache
def _members(cls):
    try:
        source = inspect.getsource(cls)
    except (OSError, TypeError):  # it is written in C
        source = ""
    return {*vars(cls), *re.findall(r"\bself\.(\w+)", source)}


def _is_namespace(node):
    return re.fullmatch(r"vars\(.+\)|.+\.__dict__", ast.unparse(node)) is not None


def _is_private(name):
    return re.fullmatch(r"_[^\W_]\w*", name) is not None and name != "_target_"


def _name(file):
    return str(file.relative_to(PACKAGE.parent))
