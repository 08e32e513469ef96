"""Convolutions and recurrences on packed tokens, against transformers' own on each sequence."""

import copy
import functools
import gc
import importlib
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from pydecode._engine.runners.packing import NO_STATE, Segments
from pydecode.hf._model.recurrent.convolution import convolve
from pydecode.hf._model.recurrent.delta_rule import DeltaInputs, delta_rule
from pydecode.hf._model.recurrent.layers import install_recurrences
from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.recurrent.state_space import ScanInputs, ScanSettings, scan
from pydecode.hf._model.twin import twin_of
from tests.hf.every_type import tiny_model_of_type
from tests.hf.model.stepping import threads
from tests.hf.tiny import tiny_model

qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
mamba2 = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")

CAPACITY = 5
both_forms = pytest.mark.parametrize("in_core", [False, True], ids=["torch", "core"])
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)
# Calls of the model, with (length, source, target) for each segment.
CALLS = [
    [(70, NO_STATE, 0), (1, NO_STATE, 1), (5, 0, 2), (7, NO_STATE, 3), (6, 0, 0), (2, 1, 4)],
    [(1, 0, 0), (1, 1, 1), (1, 2, 2), (1, 3, 3)],  # a decoding step
    [(1, 0, 1), (1, 0, 2), (1, 0, 0), (1, NO_STATE, 3)],  # a fork
    [(1, 1, 2), (1, 2, 3), (1, 3, 4), (9, 0, 1), (1, 4, 0)],  # a draft, and reused states
    [(3, 2, 2), (1, 2, 3), (2, 4, 3), (3, 1, 1), (2, 3, 4), (1, 0, 3), (1, 3, 3)],
]


def new_pool(in_core):
    pool = StatePool()
    pool.attach(in_core=in_core)
    pool.resize(CAPACITY)
    return pool


@torch.inference_mode()
def read(pool, function, call, tokens):
    lengths, sources, targets = np.array(call, np.int32).T.copy()
    pool.begin(Segments(lengths.cumsum(dtype=np.int32), sources, targets))
    return function(tokens)


def run_calls(pool, function, calls, width, dtype=torch.float32):
    """Yield each segment's outputs on random tokens, with all the tokens of its sequence."""
    generator = torch.Generator().manual_seed(0)
    sequences = {NO_STATE: torch.empty(0, width, dtype=dtype)}
    for call in calls:
        lengths = [length for length, _, _ in call]
        tokens = torch.randn(sum(lengths), width, generator=generator).to(dtype)
        outputs = read(pool, function, call, tokens).split(lengths)
        for (_, source, target), new, out in zip(call, tokens.split(lengths), outputs, strict=True):
            sequences[target] = torch.cat([sequences[source], new])
            yield out, sequences[target]


def assert_near(got, expected, tolerance):
    expected = expected[-len(got) :].double()
    assert_close(got.double(), expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0]))


# Each operator takes tokens of [count, width]: on a pool, as transformers does, and in float64.
class Convolution:
    width = 1100

    def __init__(self, dtype=torch.float32, taps=4, activation="silu"):
        self.conv = torch.nn.Conv1d(self.width, self.width, taps, groups=self.width)
        self.conv.load_state_dict(
            {"weight": normal(self.width, 1, taps), "bias": normal(self.width)}
        )
        self.conv.to(dtype).requires_grad_(False)
        self.activation = activation

    def packed(self, pool, tokens):
        return convolve(pool, 0, tokens, self.conv.weight, self.conv.bias, self.activation)

    def stock(self, tokens):
        return qwen.causal_conv1d_forward(self.conv, tokens.T[None], None, 0, self.activation)[0].T

    def exact(self, tokens):
        weight = self.conv.weight[:, 0].double()
        padded = torch.nn.functional.pad(tokens.double(), (0, 0, weight.shape[1] - 1, 0))
        sums = (padded.unfold(0, weight.shape[1], 1) * weight).sum(-1) + self.conv.bias
        return transformers.activations.ACT2FN[self.activation or "linear"](sums)


class Recurrence:
    """Four heads in two groups, with keys of 24 and values of 72, which is not in whole strips."""

    sizes = (48, 48, 288, 4, 4)
    width = sum(sizes)

    def __init__(self, dtype=torch.float32):
        self.dtype = dtype

    def split(self, tokens):
        queries, keys, values, first, second = tokens.split(self.sizes, dim=1)
        queries, keys = queries.unflatten(1, (2, 24)), keys.unflatten(1, (2, 24))
        return queries, keys, values.unflatten(1, (4, 72)), first, second

    def by_token(self, *inputs):
        widened = [values.double().repeat_interleave(4 // values.shape[1], 1) for values in inputs]
        return zip(*widened, strict=True)


class DeltaRule(Recurrence):
    def inputs(self, tokens):
        *vectors, decays, betas = self.split(tokens)
        return DeltaInputs(*vectors, -decays.float().abs() / 8, (betas.abs() / 2).clamp(max=1))

    def packed(self, pool, tokens):
        chunked = qwen.torch_chunk_gated_delta_rule
        return delta_rule(pool, 0, self.inputs(tokens), normalizes=True, chunked=chunked)

    def stock(self, tokens):
        inputs = [values[None] for values in self.inputs(tokens)]
        return qwen.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0][0]

    def exact(self, tokens):
        state, outputs = torch.zeros(4, 24, 72, dtype=torch.float64), []
        for *vectors, value, log_decay, beta in self.by_token(*self.inputs(tokens)):
            query, key = (x / (x.square().sum(1, True) + 1e-6).sqrt() for x in vectors)
            state = state * log_decay.exp()[:, None, None]
            error = value - torch.einsum("hk,hkv->hv", key, state)
            state = state + torch.einsum("h,hk,hv->hkv", beta, key, error)
            outputs.append(torch.einsum("hk,hkv->hv", query, state) / 24**0.5)
        return torch.stack(outputs)


class Scan(Recurrence):
    @property
    def settings(self):
        log_rates, biases, skips = (normal(3, 4) - 1).to(self.dtype)
        return ScanSettings(log_rates, biases, skips, step_limits=(0.1, 1.5), chunk_size=32)

    def inputs(self, tokens):
        queries, keys, values, steps, _ = self.split(tokens)
        return ScanInputs(values, keys, queries, steps)

    def packed(self, pool, tokens):
        return scan(pool, 0, self.inputs(tokens), self.settings, chunked=mamba2.mamba2_chunk_scan)

    def stock(self, tokens):
        values, keys, queries, steps = (values[None] for values in self.inputs(tokens))
        log_rates, biases, skips, limits, chunk_size = self.settings
        arguments = values, steps, -log_rates.float().exp(), keys, queries, chunk_size, skips
        return mamba2.mamba2_chunk_scan(*arguments, biases, dt_softplus=True, dt_limit=limits)[0]

    def exact(self, tokens):
        log_rates, biases, skips, limits, _ = self.settings
        state, outputs = torch.zeros(4, 24, 72, dtype=torch.float64), []
        for value, key, query, raw_step in self.by_token(*self.inputs(tokens)):
            step = (raw_step + biases).exp().log1p().clamp(*limits)
            state = state * (-log_rates.double().exp() * step).exp()[:, None, None]
            state = state + torch.einsum("h,hk,hv->hkv", step, key, value)
            outputs.append(torch.einsum("hk,hkv->hv", query, state) + skips[:, None] * value)
        return torch.stack(outputs)


each_operator = pytest.mark.parametrize("kind", [Convolution, DeltaRule, Scan])


def on(pool, operator):
    return functools.partial(operator.packed, pool)


@each_operator
@each_dtype
@both_forms
def test_segments_give_what_their_sequences_give_alone(kind, dtype, in_core):
    operator, pool = kind(dtype), new_pool(in_core)
    tolerance = max(2 * torch.finfo(dtype).eps, 5e-6)
    results = list(run_calls(pool, on(pool, operator), CALLS, kind.width, dtype))
    for out, sequence in results:
        expected = operator.stock(sequence)
        assert out.dtype == expected.dtype
        assert_near(out, expected, tolerance)
    for out, sequence in (results[0], results[-1]):
        assert_near(out, operator.exact(sequence), tolerance)


@both_forms
@pytest.mark.parametrize(("taps", "activation"), [(1, "silu"), (3, None), (12, "gelu")])
def test_a_convolution_may_have_any_taps_and_activation(taps, activation, in_core):
    operator, pool = Convolution(taps=taps, activation=activation), new_pool(in_core)
    for out, sequence in run_calls(pool, on(pool, operator), CALLS, operator.width):
        assert_near(out, operator.exact(sequence), 1e-6)


@each_operator
@each_dtype
def test_in_the_core_a_sequence_has_the_same_bits_however_it_is_read(kind, dtype, isa):
    operator, pool, alone = kind(dtype), new_pool(True), new_pool(True)
    with threads(5):
        results = list(run_calls(pool, on(pool, operator), CALLS, kind.width, dtype))
    with threads(1):
        for out, sequence in results:
            whole = read(alone, on(alone, operator), [(len(sequence), NO_STATE, 0)], sequence)
            assert torch.equal(out, whole[-len(out) :])


@each_operator
@both_forms
def test_nans_stay_in_their_own_sequence(kind, in_core):
    operator, pool = kind(), new_pool(in_core)
    tokens = normal(14, kind.width)
    spoilt = torch.full_like(tokens, torch.nan)
    read(pool, on(pool, operator), [(1, NO_STATE, state) for state in range(CAPACITY)], spoilt[:5])
    # The short segment is padded beside a longer one, and its target held NaNs.
    spoilt[:4], spoilt[11] = tokens[:4], tokens[4]
    call = [(4, NO_STATE, 1), (7, 0, 0), (1, 1, 2), (2, 1, 1)]
    out = read(pool, on(pool, operator), call, spoilt)
    assert out[4:11].isnan().all()
    assert_near(out[[0, 1, 2, 3, 11]], operator.exact(tokens[:5]), 5e-6)


@each_operator
def test_states_outlive_a_change_of_capacity_and_of_form(kind):
    operator, pool = kind(), new_pool(False)
    tokens = normal(9, kind.width)
    outputs = [read(pool, on(pool, operator), [(4, NO_STATE, 2)], tokens[:4])]
    pool.resize(40)
    pool.attach(in_core=True)
    outputs.append(read(pool, on(pool, operator), [(1, 2, 39), (2, 39, 0)], tokens[4:7]))
    pool.resize(1)
    pool.attach(in_core=False)
    outputs.append(read(pool, on(pool, operator), [(2, 0, 0)], tokens[7:]))
    assert_near(torch.cat(outputs), operator.exact(tokens), 5e-6)
    assert [len(states) for states in pool.sites.values()] == [pool.capacity] == [1]


def test_the_pool_counts_the_bytes_of_a_state_in_all_layers():
    pool = new_pool(True)
    assert pool.state_bytes == 0

    def both(tokens):
        Convolution(torch.bfloat16).packed(pool, tokens)
        DeltaRule().packed(pool, tokens[:, : DeltaRule.width])

    for _ in range(2):
        read(pool, both, [(1, NO_STATE, 0)], normal(1, Convolution.width))
    assert pool.state_bytes == 3 * 1100 * 2 + 4 * 24 * 72 * 4
    pool.clear()
    assert (pool.capacity, pool.state_bytes) == (0, 0)


def test_a_new_twin_may_have_another_dtype_but_no_other_layers():
    pool, tokens = new_pool(True), normal(6, Convolution.width)
    read(pool, on(pool, Convolution()), [(5, NO_STATE, 3)], tokens[:5])
    pool.attach(in_core=True)
    halved = on(pool, Convolution(torch.float16))
    out = read(pool, halved, [(1, 3, 3)], tokens[5:].half())
    assert_near(out, Convolution().exact(tokens), 2e-3)
    with pytest.raises(RuntimeError, match="another shape than its stored state"):
        read(pool, on(pool, Convolution(taps=3)), [(1, 3, 3)], tokens[5:])
    with pytest.raises(RuntimeError, match="has not read the earlier tokens"):
        read(pool, lambda x: halved(halved(x)), [(1, 3, 3)], tokens[5:])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.copies_to_device = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        from_host = any(torch.is_tensor(value) and value.is_cpu for value in args)
        self.copies_to_device += from_host and torch.is_tensor(out) and out.is_meta
        return out


@pytest.mark.parametrize("call", CALLS[1:4])
def test_a_device_gets_one_copy_for_all_layers_and_is_never_read(call):
    pool, convolution = new_pool(False), Convolution()
    convolution.conv.to("meta")  # which has no values to read
    tokens = torch.empty(sum(length for length, _, _ in call), convolution.width, device="meta")

    def layers(tokens):
        for _ in range(2):
            DeltaRule().packed(pool, convolution.packed(pool, tokens)[:, : DeltaRule.width])

    with Operations() as operations:
        read(pool, layers, call, tokens)
    assert operations.copies_to_device == 1


FAMILIES = [
    *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "lfm2_moe", "mamba2"),
    *("bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"),
]


@functools.cache
def mixer_of(model_type):
    """Return a tiny model's first module that has a convolution."""
    for module in tiny_model_of_type(model_type).modules():
        if any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
            return module.requires_grad_(False)
    raise AssertionError(f"{model_type} has no convolution")


def assert_packs(mixer, in_core):
    twin, pool = twin_of(mixer, with_kernels=False), new_pool(in_core)
    assert install_recurrences(twin, pool)
    calls = [[(11, NO_STATE, 0), (1, 0, 1), (9, NO_STATE, 2)], [(1, 1, 1), (1, 2, 0)]]
    for out, sequence in run_calls(pool, lambda tokens: twin(tokens[None])[0], calls, 32):
        assert_near(out, mixer(sequence[None])[0], 2e-5)
    assert "forward" not in vars(mixer)


@both_forms
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_twins_mixer_keeps_packed_sequences_apart(model_type, in_core):
    mixer = mixer_of(model_type)
    file = importlib.import_module(type(mixer).__module__)
    file_before = dict(vars(file))
    assert_packs(mixer, in_core)
    assert vars(file) == file_before


def test_a_mixer_in_training_mode_packs_too():
    assert_packs(copy.deepcopy(mixer_of("bamba")).train(), in_core=True)


def is_installed(module):
    return install_recurrences(twin_of(module, with_kernels=False), StatePool())


def test_a_model_with_only_attention_has_nothing_to_install():
    assert not is_installed(tiny_model("llama"))


@pytest.mark.parametrize(
    ("name", "other_axes"),
    [
        ("causal_conv1d_forward", 4),
        ("causal_conv1d_fn", 4),
        ("torch_chunk_gated_delta_rule", 3),
        ("l2norm", 3),
    ],
)
def test_a_patched_function_still_acts(monkeypatch, name, other_axes):
    stock, calls = getattr(qwen, name), []

    @functools.wraps(stock)
    def patch(*args, **kwargs):
        calls.append(name)
        return stock(*args, **kwargs)

    monkeypatch.setattr(qwen, name, patch)
    twin, pool = twin_of(mixer_of("qwen3_5_text"), with_kernels=False), new_pool(True)
    install_recurrences(twin, pool)
    read(pool, twin, [(3, NO_STATE, 0)], normal(1, 3, 32))
    assert calls
    # Only the other operator has states. The delta rule's have 4 axes, and a convolution's 3.
    assert [states.ndim for states in pool.sites.values()] == [other_axes]


def test_a_patched_forward_and_a_hub_kernel_are_left_alone(monkeypatch):
    mixer = copy.deepcopy(mixer_of("lfm2_moe"))
    assert is_installed(mixer)
    with monkeypatch.context() as patches:
        stock = type(mixer).forward
        doubled = functools.wraps(stock)(lambda *args: 2 * stock(*args))
        patches.setattr(type(mixer), "forward", doubled)
        assert not is_installed(mixer)
    pytest.importorskip("kernels")
    mixer._kernel_funcs["causal_conv1d_fn"].forward = lambda *args, **kwargs: None
    assert not is_installed(mixer)


def test_a_twin_and_its_pool_are_freed_with_no_collection():
    twin, pool = twin_of(mixer_of("lfm2_moe"), with_kernels=False), StatePool()
    install_recurrences(twin, pool)
    references = weakref.ref(twin), weakref.ref(pool)
    gc.disable()
    try:
        del twin, pool
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
