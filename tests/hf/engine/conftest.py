import pytest


@pytest.fixture(scope="module")
def model():
    from tests.hf.engine.parts import model_of, needs_same_bits

    model = model_of()
    needs_same_bits(model)
    return model


@pytest.fixture
def engine(model):
    from pydecode import hf
    from tests.hf.engine.parts import TOKENIZER

    with hf.Engine(model, TOKENIZER) as engine:
        yield engine
