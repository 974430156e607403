"""Libraries are patched when the script imports them, and not imported for that."""

import importlib
import sys

import pytest

from metatensor.dry_run.hooks import when_imported
from metatensor.runtime.errors import InternalError


@pytest.fixture
def import_from(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])

    def load(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        try:
            return importlib.import_module(name)
        finally:
            sys.modules.pop(name, None)

    return load


def test_the_callback_gets_what_a_module_puts_in_its_own_place(import_from):
    seen = []
    when_imported("lazy_library", seen.append)
    assert not seen
    module = import_from("lazy_library", "import sys, types\nsys.modules[__name__] = types.ModuleType('lazy_form')")
    assert seen == [module] and module.__name__ == "lazy_form"


def test_a_patch_that_does_not_fit_is_our_failure(import_from):
    when_imported("changed_library", lambda module: module.renamed)
    with pytest.raises(InternalError, match="renamed"):
        import_from("changed_library", "")
