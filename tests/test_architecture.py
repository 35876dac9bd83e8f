"""The import rules that docs/architecture.md states."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "gateway"

# A part imports only from the layers before its own. Parts of one layer do not import each other.
LAYERS = [
    {"__init__", "text", "backoff", "states", "jsonrpc", "privacy"},
    {"nostr"},
    {"channel", "message"},
    {"relay", "gate", "store", "acp"},
    {"config", "telemetry", "assistant"},
    {"agent", "isolation"},
    {"posts"},
    {"publisher", "prompts", "activity"},
    {"tools"},
    {"turns"},
    {"intake"},
    {"runner"},
    {"fleet"},
    {"app"},
    {"demo", "setup"},
    {"cli"},
    {"__main__"},
]
RANK = {part: rank for rank, layer in enumerate(LAYERS) for part in layer}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): set(imports_of(path))
    for path in PACKAGE.rglob("*.py")
}


def part_of(name):
    part = name.split(".")[1]
    return "__init__" if part == "__version__" else part


def users_of(*prefixes):
    return {
        module
        for module, names in MODULES.items()
        if any(name == prefix or name.startswith(f"{prefix}.") for name in names for prefix in prefixes)
    }


def test_imports_point_one_way():
    wrong = [
        f"{module} imports {name}"
        for module, names in MODULES.items()
        for name in names
        if name.startswith("gateway.")
        and part_of(name) != part_of(module)
        and RANK[part_of(name)] >= RANK[part_of(module)]
    ]
    assert wrong == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in names} & MODULES.keys()
        for module, names in MODULES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    ("library", "parts"),
    [
        ("gateway.assistant", {"assistant"}),
        ("pydantic_ai", {"assistant"}),
        ("nostr_sdk", {"demo"}),
        ("websockets", {"relay"}),
        ("sqlite3", {"store"}),
        *((f"sqlalchemy.{verb}", {"store"}) for verb in ("select", "insert", "update", "delete", "text")),
    ],
)
def test_a_library_stays_inside_its_part(library, parts):
    assert {part_of(module) for module in users_of(library)} == parts


def test_nostr_does_no_io():
    assert not [name for name in users_of("asyncio", "os", "socket", "pathlib") if part_of(name) == "nostr"]


def test_the_helper_needs_only_the_standard_library():
    names = set().union(*(names for module, names in MODULES.items() if ".tools.helper." in module))
    ours = ("gateway.tools.helper.", "gateway.__version__")
    assert [
        n for n in names if n.split(".")[0] not in sys.stdlib_module_names and not n.startswith(ours)
    ] == []
