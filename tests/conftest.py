"""Fixtures that several test files share."""

import numpy as np
import pytest

TEXT = (
    "The lighthouse keeper climbed the stairs at dusk, as he had for thirty years. "
    "def mean(values):\n    return sum(values) / len(values)\n"
    "1, 2, 3, 4, 5, 6, 7, 8. The capital of France is Paris, and the capital of Italy is Rome."
)


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        from tests import backends  # Not at the top: the C tests run without a built package.

        metafunc.parametrize("isa", backends.ISAS, indirect=True)


@pytest.fixture
def isa(request):
    """Run the test once on each instruction set that this CPU has."""
    from tests import backends

    with backends.use(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def simulated(monkeypatch):
    """Have drafts go by a simulated clock, whose times the test may set."""
    from tests.drafting import Simulation

    return Simulation(monkeypatch)


@pytest.fixture
def free_drafts(simulated):
    """Simulate drafts that cost next to nothing and may risk any time, so that calls have many."""
    simulated.token = simulated.draft_step = 0.01
    simulated.granted = 1e6
    return simulated


@pytest.fixture(scope="session")
def real_logits():
    """Give the logits of distilgpt2 at each place of a mixed text, and the text's ids."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(name)(ids).logits
    return logits[0].numpy(), ids[0].tolist()
