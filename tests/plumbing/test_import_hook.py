import importlib.abc
import importlib.util
import sys
import types

import pytest

from keras_fed.plumbing import import_hook


@pytest.fixture
def name(tmp_path, monkeypatch):
    """The name of a module that has not been imported."""
    (tmp_path / "awaited.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield "awaited"
    sys.modules.pop("awaited", None)


def test_the_function_runs_once_the_module_is_complete(name):
    seen = []
    import_hook.after(name, lambda: seen.append(sys.modules[name].READY))
    assert importlib.util.find_spec(name) and name not in sys.modules and not seen
    importlib.import_module(name)
    assert seen == [True]


def test_it_runs_at_once_for_a_module_that_is_imported(name):
    importlib.import_module(name)
    seen, finders = [], list(sys.meta_path)
    import_hook.after(name, lambda: seen.append(True))
    assert seen == [True] and sys.meta_path == finders


def test_other_modules_of_the_same_loader_do_not_set_it_off(name):
    class Shared(importlib.abc.Loader):
        def find_spec(self, wanted, *_):
            return importlib.util.spec_from_loader(wanted, self) if wanted == name else None

        def exec_module(self, module):
            if module.__name__ == name:
                self.exec_module(types.ModuleType(f"{name}.part"))
                module.READY = True

    seen = []
    sys.meta_path.insert(0, Shared())
    import_hook.after(name, lambda: seen.append(sys.modules[name].READY))
    importlib.import_module(name)
    assert seen == [True]


def test_a_missing_module_fails_as_usual(name):
    import_hook.after(f"{name}_in_vain", pytest.fail)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{name}_in_vain")
