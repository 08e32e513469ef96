"""What the tests of accelerate and TRL share."""

import contextlib
import os
from unittest import mock

import pytest
import torch


@contextlib.contextmanager
def own_accelerate_state():
    """Undo what accelerate keeps for the whole process, such as its precision."""
    state = pytest.importorskip("accelerate.state")
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


def unwrapped_logits(model, ids):
    """Return the logits of a model's own class, with no wrapper and so with no autocast."""
    with torch.no_grad():
        return type(model).forward(model, torch.as_tensor(ids), use_cache=False).logits


def require_kernels(monkeypatch):
    """Make this a CPU without matrix units, or skip the test if the kernels do not run here."""
    from pydecode import hf
    from tests.hf.dropin.compare import shared_model

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    if hf.which_runner(shared_model("llama")).kernels == "torch":
        pytest.skip("the kernels do not run here")
