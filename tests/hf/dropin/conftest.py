import pytest


@pytest.fixture
def model():
    """Give the tiny Llama that tests share, and must leave as it is."""
    from tests.hf.dropin.compare import shared_model

    return shared_model("llama")
