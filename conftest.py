"""Which docstring examples can run here. The tests' own fixtures are in tests/conftest.py."""

from importlib.util import find_spec

import pytest

collect_ignore = [] if find_spec("torch") and find_spec("transformers") else ["pydecode/hf"]


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem) and "from_pretrained(" in item.dtest.docstring:
            item.add_marker(pytest.mark.models)
