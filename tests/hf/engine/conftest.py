import pytest

from pydecode import hf
from tests.hf.engine.parts import TOKENIZER, model_of, needs_same_bits


@pytest.fixture(scope="module")
def model():
    model = model_of()
    needs_same_bits(model)
    return model


@pytest.fixture
def engine(model):
    with hf.Engine(model, TOKENIZER) as engine:
        yield engine
