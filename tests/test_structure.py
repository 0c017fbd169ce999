"""The layout that docs/code.md describes. import-linter checks the layers, by the contracts in pyproject.toml."""

import ast
import collections
import pathlib

import pytest

PACKAGE = pathlib.Path(__file__).parents[1] / "keras_fed"
MODULES = {path.relative_to(PACKAGE).with_suffix(""): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_every_class_says_what_it_is():
    classes = [(path, node) for path, tree in MODULES.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)]


def test_no_two_classes_share_a_name():
    classes = [node.name for tree in MODULES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    counts = collections.Counter(name for name in classes if not name.startswith("_"))
    assert not [name for name, count in counts.items() if count > 1]


def test_no_folder_has_more_than_twenty_modules():
    counts = collections.Counter(path.parent for path in MODULES)
    assert not {folder: count for folder, count in counts.items() if count > 20}


@pytest.mark.parametrize(
    ("framework", "rooms"),
    [
        ("tensorflow", ["backends/tensorflow", "tff", "engines/tff", "saving/export"]),
        ("jax", ["backends/jax"]),
        ("torch", ["backends/torch"]),
    ],
)
def test_only_its_own_rooms_import_a_framework_at_the_top(framework, rooms):
    def imported(tree):
        for node in tree.body:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module

    users = [path for path, tree in MODULES.items() if any(name.startswith(framework) for name in imported(tree))]
    assert users and not [path for path in users if not any(map(path.is_relative_to, rooms))]
