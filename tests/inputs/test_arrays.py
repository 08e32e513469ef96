"""The kinds, types and layouts of arrays that go in, and the kinds that come out."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pydecode
from pydecode._inputs.arrays import HostBuffer
from tests import workloads
from tests.fresh_process import mostly_torch

CUBE = np.random.default_rng(0).normal(size=(4, 3, 330)).astype(np.float32)
LOGITS = np.ascontiguousarray(CUBE[:, 0])

FUNCTIONS = [
    lambda x: pydecode.sample(x, seed=1, top_p=0.9),
    lambda x: pydecode.probs(x, top_k=7),
    lambda x: pydecode.process(x, logit_bias={0: 1}),
    lambda x: pydecode.Sampler(seed=1).step(x.reshape(-1, x.shape[-1]) if np.ndim(x) == 3 else x),
    pydecode.log_softmax,
    pydecode.logsumexp,
    pydecode.entropy,
    lambda x: pydecode.token_logprobs(x, np.ones(np.shape(x)[:-1], int)),
    lambda x: pydecode.top_logprobs(x, 3)[0],
    lambda x: pydecode.top_logprobs(x, 3)[1],
]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_read_as(source, plain, kind=np.ndarray):
    for function in FUNCTIONS:
        result = function(source)
        assert isinstance(result, kind)
        assert_array_equal(np.asarray(result), function(plain), strict=True)


def unaligned(x):
    buffer = np.zeros(x.nbytes + 1, np.uint8)
    view = buffer[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


LAYOUTS = {
    "last_position": lambda x: x[:, -1],
    "all_but_last_position": lambda x: x[:, :-1],
    "swapped_batch_axes": lambda x: x.transpose(1, 0, 2),
    "trimmed_vocabulary": lambda x: x[:, 0, 1:-2],
    "every_other_token": lambda x: x[:, 0, ::2],
    "reversed": lambda x: x[::-1, 0, ::-1],
    "reversed_rows": lambda x: x[::-1, 0],
    "column_major": np.asfortranarray,
    "one_read_only_row": lambda x: np.broadcast_to(x[0, 0], (5, 330)),
    "one_read_only_column": lambda x: np.broadcast_to(x[:, 0, :1], (4, 330)),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("dtype", workloads.DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read_as_its_float32_copy(isa, layout, dtype):
    view = LAYOUTS[layout](CUBE.astype(dtype))
    assert_read_as(view, np.array(view, np.float32, order="C"))


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8", np.int8, np.int32, np.int64, np.uint16])
def test_other_number_types_are_read_as_float32(dtype):
    logits = (5 * np.abs(LOGITS)).astype(dtype)
    assert_read_as(logits, logits.astype(np.float32))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_precision_number_is_read_exactly(isa, dtype):
    numbers = np.arange(2**16, dtype=np.uint16).view(dtype)
    numbers = numbers[numbers.astype(np.float32) < np.inf]
    assert_array_equal(pydecode.process(numbers), numbers.astype(np.float32))


@pytest.mark.parametrize("logits", [[1.0, 1 + 1e-12], np.array([2**40, 2**40 + 1])])
def test_wider_numbers_are_rounded_to_float32_before_they_rank(logits):
    assert pydecode.sample(logits, temperature=0) == 0


def test_lists_give_numpy():
    assert_read_as(LOGITS.tolist(), LOGITS)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_any_dlpack_source_gives_numpy():
    tokens = pydecode.sample(OnlyDLPack(CUBE[:, -1]), seed=1)
    assert type(tokens) is np.ndarray
    assert_array_equal(tokens, pydecode.sample(CUBE[:, -1], seed=1))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_jax_gives_numpy(dtype):
    logits = pytest.importorskip("jax.numpy").asarray(LOGITS, dtype)
    assert_read_as(logits, np.asarray(logits, np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize("layout", ["last_position", "all_but_last_position", "every_other_token"])
def test_torch_in_gives_torch_out(torch, layout, dtype):
    logits = LAYOUTS[layout](torch.tensor(CUBE).to(getattr(torch, dtype)))
    assert_read_as(logits, logits.float().numpy().copy(), torch.Tensor)


def test_one_torch_row_gives_a_tensor_without_dimensions(torch):
    token = pydecode.sample(torch.tensor([0.0, 99.0]))
    assert (token.shape, token.dtype, token.item()) == ((), torch.int64, 1)


def test_sampling_reads_a_tensor_that_requires_grad(torch):
    logits = torch.tensor(LOGITS, requires_grad=True) * 1
    for function in FUNCTIONS[:4]:
        assert_array_equal(function(logits).numpy(), function(LOGITS))


@pytest.mark.parametrize("function", FUNCTIONS[4:])
def test_logprobs_refuse_a_gradient_only_while_grad_mode_is_on(torch, function):
    logits = torch.tensor(LOGITS, requires_grad=True)
    with pytest.raises(ValueError, match="grad"):
        function(logits)
    with torch.no_grad():
        assert_array_equal(function(logits).numpy(), function(LOGITS))


@pytest.mark.parametrize("mask", [LOGITS > 0, workloads.packed(LOGITS > 0)])
def test_other_arguments_may_be_tensors_or_strided(torch, mask):
    arguments = {
        "mask": mask,
        "prompt": np.arange(400).reshape(4, 100) % 330,
        "generated": np.arange(12, dtype=np.int32).reshape(4, 3) - 2,
        "seed": np.arange(4),
        "stream": np.arange(4) + 7,
        "repetition_penalty": np.array([0.25, 0.5, 2, 4]),
    }
    wanted = pydecode.sample(LOGITS, **arguments)
    for convert in torch.tensor, lambda a: np.repeat(a, 2, axis=-1)[..., ::2]:
        converted = {name: convert(value) for name, value in arguments.items()}
        assert_array_equal(pydecode.sample(LOGITS, **converted), wanted)


@pytest.mark.parametrize("logits", [None, "text", {}, [["a", "b"]], np.ones(3, complex)])
def test_logits_that_are_not_real_numbers_are_a_type_error(logits):
    with pytest.raises(TypeError, match="logits"):
        pydecode.sample(logits)


@pytest.mark.parametrize("logits", [np.array(1.0), [], np.zeros((3, 0)), [[1, 2], [3]]])
@pytest.mark.parametrize("function", [pydecode.sample, pydecode.log_softmax])
def test_logits_without_a_vocabulary_axis_are_a_value_error(function, logits):
    with pytest.raises(ValueError, match="logits"):
        function(logits)


class OnAnotherDevice:
    """Like CuPy's array, it refuses to become NumPy's by itself."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")


def test_a_dlpack_source_that_refuses_numpy_is_read_through_dlpack():
    mask = np.arange(330) % 2 == 0
    found = pydecode.sample(OnAnotherDevice(LOGITS), mask=OnAnotherDevice(mask), temperature=0)
    assert_array_equal(found, np.where(mask, LOGITS, -np.inf).argmax(-1))


@pytest.mark.parametrize("maker", ["PRNGKey", "key"])
def test_a_jax_key_is_one_seed(maker):
    random = pytest.importorskip("jax").random
    flat, key = np.zeros((2, 1000)), getattr(random, maker)
    assert_array_equal(pydecode.sample(flat, seed=key(7)), pydecode.sample(flat, seed=7))
    assert_array_equal(
        pydecode.sample(flat, seed=[key(7), key(8)]), pydecode.sample(flat, seed=[7, 8])
    )
    keys = random.split(key(7), 2)
    assert_array_equal(pydecode.sample(flat, seed=keys), pydecode.sample(flat, seed=list(keys)))


@pytest.mark.slow
@mostly_torch
def test_calls_inside_torch_compile_give_what_they_give_outside():
    torch = pytest.importorskip("torch")

    def steps(logits):
        logits = logits * 2
        sampler = pydecode.Sampler(seed=1, prompt=[[1]] * 4, repetition_penalty=2)
        sampler.accept([2] * 4)
        search = pydecode.BeamSearch([[1]] * 4, num_beams=2, max_new_tokens=3)
        found = [pydecode.sample(logits, seed=1, top_p=0.9), sampler.step(logits)]
        found += [
            *search.step(logits),
            pydecode.log_softmax(logits),
            *pydecode.top_logprobs(logits, 2),
        ]
        return [part + 1 for part in found]

    logits = torch.from_numpy(LOGITS)
    torch.testing.assert_close(torch.compile(steps, backend="eager")(logits), steps(logits))


def test_a_model_function_is_told_which_part_of_its_output_is_wanted():
    def generate(output):
        return pydecode.generate(lambda rows: output, [[0]] * 4, max_new_tokens=1, temperature=0)

    for loss in (None, 0.5, np.float32(0.5)):
        with pytest.raises(TypeError, match=r"logits and a loss.*\[rows, vocab\]"):
            generate((CUBE, loss))
    with pytest.raises(ValueError, match=r"logits\[:, -1\]"):
        generate(CUBE)
    assert [one.tokens for [one] in generate(CUBE[:, :1])] == LOGITS.argmax(-1)[:, None].tolist()


def test_logits_from_a_gpu_come_to_the_host_whatever_the_default_device(torch):
    class OnGpu(torch.Tensor):
        is_cpu, is_cuda = False, True

    class WithoutPinning(torch.overrides.TorchFunctionMode):  # which needs a GPU's driver
        def __torch_function__(self, function, types, args=(), kwargs=None):
            others = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
            return function(*args, **others)

    logits = torch.from_numpy(LOGITS).as_subclass(OnGpu)
    with WithoutPinning(), torch.device("meta"):
        on_host = HostBuffer()(logits)
    assert on_host.device.type == "cpu"
    assert_array_equal(on_host.numpy(), LOGITS)


def test_the_logits_of_no_rows_lie_with_the_model_whatever_the_default_device(torch):
    pytest.importorskip("transformers")
    from tests.hf.tiny import tiny_model

    model = pydecode.hf.Model(tiny_model("llama"))
    with torch.device("meta"):
        assert model.start([]).is_cpu
