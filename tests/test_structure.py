"""The layout that docs/code.md describes. import-linter checks the layers, by the contracts in pyproject.toml."""

import ast
import pathlib

PACKAGE = pathlib.Path(__file__).parents[1] / "keras_fed"
MODULES = {path.relative_to(PACKAGE).with_suffix(""): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def test_every_class_says_what_it_is():
    classes = [(path, node) for path, tree in MODULES.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert not [f"{path}: {node.name}" for path, node in classes if not ast.get_docstring(node)]
