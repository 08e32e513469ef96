"""A Head gives the tokens of its own logits, and computes few of them."""

import copy
import pickle
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pydecode
from tests import backends, workloads
from tests.conftest import TEXT
from tests.workloads import FULL

SHORT = [
    {"temperature": 0},
    {},
    {"temperature": 0.3},
    {"top_k": 20},
    {"top_p": 0.9},
    {"top_p": 0.5, "temperature": 1.3},
    {"min_p": 0.05},
    {"min_p": 0.02, "top_p": 0.8, "order": ["min_p", "top_p", "temperature"], "temperature": 2},
    {"top_k": 40, "typical_p": 0.8},
    {"top_p": 0.95, "repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": {3: 4.0}},
]


def layer(rng, vocab=3000, width=48):
    """Give weights whose logits are about as peaked as a language model's."""
    weight = rng.normal(size=(vocab, width)) * 3 / np.sqrt(width)
    return weight.astype("f"), -np.log(rng.permutation(vocab) + 1.0).astype("f")


def computed(head):
    return head._layer.logits_computed


def assert_same_tokens(head, hidden, logits=None, **call):
    """Return whether the short way was enough."""
    head._layer._debt = 0  # or it would pause where the bounds are of little use
    before = computed(head)
    tokens = pydecode.sample(head(hidden), **call)
    is_short = computed(head) - before < len(hidden) * len(head._layer.weight)
    logits = head.logits(hidden) if logits is None else logits
    assert_array_equal(tokens, pydecode.sample(logits, **call), str(call))
    return is_short


def outliers(rng, values):
    return values * np.where(rng.random(values.shape[1]) < 0.05, 200, 1)


def spikes(rng, values):
    return values * np.where(rng.random(values.shape) < 0.002, 300, 1)


HOSTILE = {
    "plain": lambda rng, weight, hidden: (weight, hidden),
    "outlier columns": lambda rng, weight, hidden: (weight, outliers(rng, hidden)),
    "outlier weights": lambda rng, weight, hidden: (spikes(rng, weight), hidden),
    "a common part": lambda rng, weight, hidden: (weight + 5, hidden + 20),
    "equal rows": lambda rng, weight, hidden: (weight[rng.integers(400, size=3000)], hidden),
    "all rows equal": lambda rng, weight, hidden: (weight[[0] * 3000], hidden),
    "zeros": lambda rng, weight, hidden: (weight * (weight > 0.5), hidden * (hidden[:, :1] > -1.5)),
    "huge": lambda rng, weight, hidden: (weight * 1e12, hidden * 1e5),
    "too huge": lambda rng, weight, hidden: (weight * 1e-25, hidden * 1e25),
    "tiny": lambda rng, weight, hidden: (weight * 1e-9, hidden * 1e-9),
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_states_give_the_tokens_of_the_logits(isa, kind):
    rng = np.random.default_rng(list(kind.encode()))
    draws, short, calls = 0, 0, 0
    while draws < (10_000 if FULL else 400):
        weight, bias = layer(rng)
        weight, states = HOSTILE[kind](rng, weight, rng.normal(size=(400, 48)))
        dtype = workloads.pick(rng, np.float32, ml_dtypes.bfloat16)
        head = pydecode.Head(weight.astype(dtype), workloads.pick(rng, None, bias.astype(dtype)))
        for hidden, settings in zip(states.reshape(-1, 4, 48), SHORT * 10, strict=True):
            call = {"seed": workloads.uint64(rng), "generated": rng.integers(3000, size=(4, 9))}
            short += assert_same_tokens(head, hidden, **call, **settings)
            draws, calls = draws + 4, calls + 1
    assert short > calls / 2 or kind in ("all rows equal", "too huge", "tiny")


@pytest.mark.models
@pytest.mark.slow
def test_real_states_give_the_tokens_of_the_logits(isa, rng):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    states, head = model.base_model(ids).last_hidden_state[0], pydecode.Head(model.lm_head.weight)
    logits, calls = head.logits(states), 6250 if FULL else 20
    assert_allclose(logits, model(ids).logits[0], atol=1e-3)
    before = computed(head)
    for call in range(calls):
        rows, settings = rng.integers(len(states), size=16), SHORT[call % len(SHORT)]
        assert_same_tokens(
            head, states[rows], logits[rows], seed=call, prompt=ids.repeat(16, 1), **settings
        )
    assert computed(head) - before < 0.2 * calls * 16 * logits.shape[1]


def test_any_settings_history_and_mask_give_the_tokens_or_the_error_of_the_logits(isa, rng):
    short = 0
    for _ in range(1500 if FULL else 150):
        vocab, width = workloads.pick(rng, 5, 65, 700, 2049), workloads.pick(rng, 1, 17, 64, 130)
        head, hidden = pydecode.Head(*layer(rng, vocab, width)), rng.normal(size=(2, width))
        pool = workloads.token_pool(rng, head.logits(hidden[0]))
        call = workloads.settings(rng, pool) | {"mask": workloads.mask(rng, 2, vocab)}
        call |= {name: [workloads.history(rng, pool)] * 2 for name in ("prompt", "generated")}
        try:
            pydecode.sample(head.logits(hidden), seed=1, **call)
        except pydecode.LogitsError as error:
            with pytest.raises(pydecode.LogitsError, match=re.escape(str(error))):
                pydecode.sample(head(hidden), seed=1, **call)
        else:
            short += assert_same_tokens(head, hidden, seed=1, **call)
    assert short > 15


@pytest.mark.skipif(pydecode.info()["isa"] == "portable", reason="all logits are quicker there")
@pytest.mark.parametrize("settings", SHORT, ids=str)
def test_the_short_way_computes_few_logits(rng, settings):
    head, states = pydecode.Head(*layer(rng, 20_000)), rng.normal(size=(40, 48))
    mask = rng.random(20_000) < 0.7
    for seed, hidden in enumerate(states):
        pydecode.sample(head(hidden), seed=seed, mask=mask, prompt=[1, 2, 3], **settings)
    assert computed(head) < 0.15 * 40 * 20_000


def test_bounds_of_no_use_are_soon_left_aside():
    head, hidden = pydecode.Head(np.ones((20_000, 8))), np.ones(8)
    for seed in range(200):
        pydecode.sample(head(hidden), seed=seed, top_p=0.5)
    assert computed(head) < 1.05 * 200 * 20_000


@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"mirostat": 2}, {"top_k": 9, "mirostat": 2}])
def test_a_sampler_steps_ends_and_stores_as_on_the_logits(rng, settings):
    head, states = pydecode.Head(*layer(rng)), rng.normal(size=(12, 20, 48))
    call = {"seed": 5, "max_new_tokens": rng.integers(14, size=20), "presence_penalty": 1.0}
    short, whole = (pydecode.Sampler(**call, pad_token_id=7, **settings) for _ in range(2))
    for hidden in states:
        hidden[short.finished] = np.nan  # which is not read
        assert_array_equal(short.step(head(hidden)), whole.step(head.logits(hidden)))
    assert pickle.dumps(short) == pickle.dumps(whole)


@pytest.mark.parametrize("place", ["hidden", "weight", "bias"])
@pytest.mark.parametrize("settings", SHORT[:5], ids=str)
def test_nan_is_the_same_error_on_both_routes_and_changes_nothing(isa, rng, place, settings):
    parts = dict(zip(("weight", "bias"), layer(rng), strict=True))
    parts["hidden"] = rng.normal(size=(3, 48))
    parts[place][-1] = np.nan
    head, errors = pydecode.Head(parts["weight"], parts["bias"]), []
    for route in (head, head.logits):
        sampler = pydecode.Sampler(prompt=[[1]] * 3, **settings)
        with pytest.raises(pydecode.LogitsError, match="NaN") as caught:
            sampler.step(route(parts["hidden"]))
        errors.append((str(caught.value), caught.value.rows))
        assert not any(map(len, sampler.generated))
    assert errors[0] == errors[1]


def test_a_masked_nan_an_infinite_bias_and_a_banning_one_act_as_in_the_logits(rng):
    weight, bias = layer(rng)
    weight[5], bias[1000:] = np.nan, -np.inf
    hidden, mask = rng.normal(size=(8, 48)), np.arange(3000) != 5
    head = pydecode.Head(weight, bias)
    assert [assert_same_tokens(head, hidden, mask=mask, seed=n, top_p=0.9) for n in (0, 1)][1]
    bias[[8, 9]] = np.inf
    assert {*pydecode.sample(pydecode.Head(weight, bias)(hidden), mask=mask, seed=0)} == {8, 9}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_logits_are_the_product_in_any_batch_and_on_any_threads(isa, rng, dtype, order):
    weight, bias = (part.astype(dtype, order=order) for part in layer(rng, 700, 1100))
    head, hidden = pydecode.Head(weight, bias), rng.normal(size=(2, 5, 1100)).astype(dtype)
    logits = head.logits(hidden)
    assert logits.dtype == np.float32
    exact = hidden.astype(float) @ weight.astype(float).T + bias.astype(float)
    assert_allclose(logits, exact, atol=3e-5)
    with backends.use(threads=1):
        assert_array_equal(head.logits(hidden[1, 3]), logits[1, 3])
    assert_array_equal(pydecode.sample(head(hidden), seed=0), pydecode.sample(logits, seed=0))
    assert_array_equal(pickle.loads(pickle.dumps(head)).logits(hidden), logits)


def test_a_head_and_its_stand_in_are_snapshots(rng):
    (weight, bias), hidden = layer(rng), rng.normal(size=(3, 48)).astype("f")
    head = pydecode.Head(weight, bias)
    logits, stand_in, kept = head.logits(hidden), head(hidden), hidden.copy()
    weight[:], bias[:], hidden[:] = 0, 0, 0
    assert_array_equal(pydecode.sample(stand_in, seed=1), pydecode.sample(logits, seed=1))
    assert_array_equal(copy.deepcopy(head).logits(kept), logits)


def test_an_edit_through_the_stand_in_counts_on_every_route(rng):
    logits = pydecode.Head(*layer(rng))(rng.normal(size=(1, 48)))
    [best] = pydecode.sample(logits, temperature=0)
    logits[0][best] = -np.inf
    assert pydecode.sample(logits, temperature=0) == np.asarray(logits).argmax() != best


def test_a_head_holds_no_batch_and_minds_no_underflow(rng):
    head = pydecode.Head(layer(rng)[0] * np.float32(1e-25))
    logits = head(np.full((40, 48), 1e-45, "f"))
    with np.errstate(all="raise"):
        pydecode.sample(logits)
    states = weakref.ref(logits.states)
    del logits
    assert states() is None


def test_whatever_takes_logits_takes_the_stand_in(rng):
    head, hidden = pydecode.Head(*layer(rng)), rng.normal(size=(2, 48))
    uses = [
        np.asarray,
        pydecode.log_softmax,
        lambda logits: logits[:, 3],
        lambda logits: pydecode.probs(logits, top_p=0.9),
        lambda logits: pydecode.Sampler(seed=0).step_with_logprobs(logits).logprobs,
        lambda logits: pydecode.BeamSearch([[1], [2]], num_beams=2, max_new_tokens=2).step(logits),
        lambda logits: str(pydecode.explain(logits, row=1, seed=0, top_k=3)),
    ]
    for use in uses:
        assert_array_equal(use(head(hidden)), use(head.logits(hidden)))
    assert pydecode.sample(head(np.empty((0, 48)))).shape == (0,)
    assert type(pydecode.sample(head(hidden[0]))) is np.int64


@pytest.mark.parametrize(
    "options", [{}, {"draft": "lookup"}, {"num_beams": 2}, {"logprobs": "raw"}]
)
@pytest.mark.usefixtures("free_drafts")
def test_a_model_may_return_the_stand_in(rng, options):
    head, table = pydecode.Head(*layer(rng)), rng.normal(size=(3000, 48))

    def results(route):
        def model(rows):
            return route(table[[row[-1] % 7 for row in rows]])

        call = {"max_new_tokens": 20, "seed": 0, "num_return_sequences": 2, "batch_size": 3}
        return pydecode.generate(model, [[1], [2, 3]], **call, **options)

    assert results(head) == results(head.logits)


def test_threads_share_a_head(rng):
    head, states = pydecode.Head(*layer(rng)), rng.normal(size=(64, 2, 48))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda one: pydecode.sample(head(one), seed=0, top_p=0.9), states))
    assert_array_equal(found, [pydecode.sample(head.logits(h), seed=0, top_p=0.9) for h in states])


def test_torch_gets_tensors_and_its_own_generator():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(32, 900).bfloat16(), torch.randn(4, 32, requires_grad=True)
    head, tokens = pydecode.Head(linear.weight, linear.bias), []
    with pytest.raises(ValueError, match="no gradient"):
        head.logits(hidden)
    for logits in (head(hidden), head(hidden)[:2]):
        with pytest.raises(ValueError, match=r"no gradient.*hidden\.detach"):
            pydecode.entropy(logits)
    for logits in (head(hidden), head.logits(hidden.detach())):
        torch.manual_seed(1)
        tokens.append(pydecode.sample(logits, generator=None))
    assert torch.equal(*tokens)
    with pytest.raises(TypeError, match=r"Pass its \.weight"):
        pydecode.Head(linear)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda head: pydecode.Head(np.ones(4)), ValueError, r"shape \[vocab, width\]"),
        (lambda head: pydecode.Head(np.ones((0, 4))), ValueError, r"shape \[vocab, width\]"),
        (lambda head: pydecode.Head(np.ones((9, 4)), [1, 2]), ValueError, "bias must have shape"),
        (lambda head: pydecode.Head("weights"), TypeError, "real numbers"),
        (lambda head: head(np.ones(9)), ValueError, r"hidden must have shape \[..., 4\]"),
        (pydecode.sample, TypeError, r"head\(hidden\)"),
        (lambda head: pydecode.sample(head(np.ones(4)), mask=[True]), ValueError, "mask has shape"),
        (
            lambda head: pydecode.sample(head(np.ones(4)), suppress_tokens=[9]),
            ValueError,
            "outside",
        ),
        (lambda head: pydecode.Sampler(seed=[1, 2]).step(head([1] * 4)), ValueError, "has 1 rows"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pydecode.Head(np.ones((9, 4))))
