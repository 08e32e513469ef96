"""Which docstring examples can run here. The tests' own fixtures are in tests/conftest.py."""

from importlib.util import find_spec

import pytest

_WITH_MODELS = ("_named_models.py", "_records/provenance.py", "_running/worker")
_NEEDS = {
    "pydecode/hf": ("torch", "transformers"),
    **{f"pydecode/evaluate/{name}": ("torch", "transformers") for name in _WITH_MODELS},
    "pydecode/evaluate/_running/ray_workers.py": ("ray",),
    "pydecode/evaluate/harness.py": ("torch", "transformers", "lm_eval"),
    "pydecode/evaluate/inspect_provider.py": ("inspect_ai",),
    "pydecode/evaluate/_inspect": ("torch", "transformers", "inspect_ai"),
}
collect_ignore = [path for path, extras in _NEEDS.items() if not all(map(find_spec, extras))]


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem) and "from_pretrained(" in item.dtest.docstring:
            item.add_marker(pytest.mark.models)
