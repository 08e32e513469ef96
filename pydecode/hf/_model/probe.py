"""A short trial of whether a model gives its own logits when its tokens are packed."""

import functools
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.runners.packing import PackedInput
from pydecode._inputs.arrays import Array
from pydecode.errors import KernelError
from pydecode.hf import _internals
from pydecode.hf._model import obstacles
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.attention import NO_WINDOW, Attention, Form
from pydecode.hf._model.packed import Arithmetic, CachePool, PackedModel, Reach

_LENGTH = 5
_SCALARS = {bool, int, float, str, type(None)}
# The arguments of attention that the pool follows, or that transformers' own functions pass over.
_KNOWN = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids"),
    *("cache_position", "return_dict"),
}


class Fit(NamedTuple):
    """How a model can be packed."""

    slot_bytes: int  # what a slot of its pool takes
    fuses: bool  # fused layers give the same bits as its own


# For each model, its structure when it was last probed, and the verdict.
_PROBED: "weakref.WeakKeyDictionary[Any, tuple[Any, str | Fit]]" = weakref.WeakKeyDictionary()


class _UnfitError(Exception):
    """Says why a model cannot be packed."""


class _WatchfulPool(CachePool):
    """Looks at what each layer asks of attention, which the probe is too short to show."""

    windows: frozenset[int] = frozenset()
    is_eager = False
    positions: Tensor  # as the model gets them

    def attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        scaling: float | None = None,
        **options: Any,
    ) -> Tensor:
        for name, given in options.items():
            if name not in _KNOWN and (isinstance(given, Tensor) or given):
                raise _UnfitError(f"its attention takes {name}")
        if not _is_causal(attention_mask, self.positions):
            raise _UnfitError("its attention has a mask of its own")
        form = self.form(query, attention_mask, scaling, options)
        self.windows |= {form.window}
        if self.is_eager and (eager := obstacles.eager_attention(type(module))):
            own = functools.partial(eager, module, scaling=scaling, **options)
            _compare_attention(own, form, [query, key, value])
        return super().attend(module, query, key, value, attention_mask, scaling, **options)


def _compare_attention(eager: Any, form: Form, like: list[Tensor]) -> None:
    """Look for what a function takes from its module, which rounding or the weights could hide."""
    noise, device = np.random.default_rng(0), like[0].device
    shapes = ((one.shape[1], _LENGTH, one.shape[3]) for one in like)
    vectors = [
        torch.from_numpy(noise.standard_normal(one, np.float32)).to(device) for one in shapes
    ]
    mask = torch.full((1, 1, _LENGTH, _LENGTH), -1e9, device=device).triu(1)
    own = eager(*(one[None] for one in vectors), mask)[0][0]
    places = np.arange(_LENGTH, dtype=np.int32)
    attention = Attention(PackedInput(places, places, 0 * places, places, places), in_core=False)
    pools = list(map(torch.empty_like, vectors[1:]))
    if (attention(vectors, pools, form._replace(window=NO_WINDOW)) - own).norm() > own.norm() / 50:
        raise _UnfitError("its attention has settings of its own")


def _is_causal(mask: Any, positions: Tensor) -> bool:
    """Say whether a token sees its window of those before it and nothing else, however far on."""
    if isinstance(mask, Reach):
        window = min(mask.window, 2**20)
        near = (0, window, 2 * window, 3 * window + window // 2)
        keys = torch.tensor([max(place + step, 0) for place in near for step in (-1, 0, 1)])
        distance, first = keys[:, None] - keys, torch.zeros((), dtype=torch.long)
        seen = mask.function(first, first, keys[:, None], keys[None])
        return bool((seen == (distance >= 0) & (distance < mask.window)).all())
    if mask is None:
        return True
    # Older models make their mask themselves, from the places in the row and `cache_position`.
    seen, places = (mask == 0).cpu(), torch.arange(mask.shape[-1])
    own = places[: len(positions)]
    lasts = own, own.maximum(positions)
    return any(bool((seen == (places <= last[:, None])).all()) for last in lasts)


def probe(architecture: Architecture, *, in_core: bool) -> str | Fit:
    """Return why a model cannot be packed, or else how it can."""
    model = architecture.inner
    layers = list(model.modules())
    modules = [type(layer).forward for layer in layers]
    settings = [
        (name, value)
        for layer in layers
        for name, value in vars(layer).items()
        if type(value) in _SCALARS and name[0] != "_"
    ]
    tensor_classes = {type(weight) for layer in layers for weight in layer._parameters.values()}
    config = repr(vars(model.config))
    arithmetic = _coarsest_dtype(model), model.device, in_core
    structure = modules, settings, tensor_classes, config, arithmetic
    known = _PROBED.get(model)
    if known is None or known[0] != structure:
        gpus = [model.device] * (model.device.type == "cuda")
        try:
            with torch.no_grad(), torch.random.fork_rng(gpus, enabled=model.training):
                known = _PROBED[model] = structure, _tried(architecture, in_core)
        except Exception as error:  # not kept, as it may be a passing lack of memory
            return f"packed tokens raise {type(error).__name__}"
    return known[1]


def _coarsest_dtype(model: Any) -> Any:
    device = model.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocast else model.dtype


def _tried(architecture: Architecture, in_core: bool) -> str | Fit:
    try:
        model = PackedModel(architecture, _WatchfulPool(0), Arithmetic(in_core))
        _compare(architecture, model)
    except _UnfitError as error:
        return str(error)
    size = sum(pool[:, 0].nbytes for pools in model.pool.layers.values() for pool in pools)
    return Fit(size, in_core and _may_fuse(architecture))


def _may_fuse(architecture: Architecture) -> bool:
    fused = PackedModel(architecture, CachePool(0), Arithmetic(in_core=True, fuses=True))
    if not fused.is_fused:
        return False
    ids = _some_ids(architecture)
    places = np.arange(len(ids), dtype=np.int32)
    piece = PackedInput(ids, places, 0 * places, places, places[-1:])
    expected = PackedModel(architecture, CachePool(0), Arithmetic(in_core=True)).read(piece)
    try:
        return torch.equal(fused.read(piece), expected)
    except (AttributeError, IndexError, TypeError, KernelError):  # another release's layer
        return False


def _some_ids(architecture: Architecture) -> Array:
    vocab = architecture.vocab_size or _LENGTH
    length = min(_LENGTH, architecture.context_length or _LENGTH)
    return np.array([(vocab // 3 + 7 * place) % vocab for place in range(length)])


def _compare(architecture: Architecture, model: PackedModel) -> None:
    """Read four copies of a sequence in one row: plain, poisoned, backwards, and misplaced."""
    pool = model.pool
    assert isinstance(pool, _WatchfulPool)
    pool.is_eager = _internals.attention_name(architecture.inner) == "eager"
    length = len(ids := _some_ids(architecture))
    copies, steps = np.tile(np.arange(4, dtype=np.int32), length), np.arange(length).repeat(4)
    positions = np.where(copies == 2, length - 1 - steps, steps).astype(np.int32)
    slots, places = np.arange(4 * length, dtype=np.int32), np.arange(4 * length)

    def poison(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        """NaN shows where tokens meet outside attention, even through weights that are still 0."""
        return embedded.index_fill(1, architecture.tensor(places[copies == 1]), torch.nan)

    def misplace(module: Any, inputs: Any, options: dict[str, Any]) -> None:
        options["position_ids"][0, 3::4] = options["position_ids"][0, 2::4]
        pool.positions = options["position_ids"][0].cpu()

    model.twin.get_input_embeddings().register_forward_hook(poison)
    model.twin.register_forward_pre_hook(misplace, with_kwargs=True)
    logits = model.read(
        PackedInput(ids[positions], positions, copies * length, slots, places[copies != 1])
    )
    if not pool.windows:
        raise _UnfitError("it does not use transformers' AttentionInterface")
    if pool.windows != obstacles.cache_windows(architecture.inner):
        raise _UnfitError("its cache and its masks have different windows")
    if len(logits) != 3 * length:
        raise _UnfitError("its logits do not come from its output layer")

    inputs = {"input_ids": architecture.tensor(ids[None])}
    if "attention_mask" in architecture.parameters:
        # With no mask and no cache, transformers 4 builds a mask that overrides `is_causal`.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    own = architecture.run(0, use_cache=False, **inputs).logits[0]
    # A model may rule tokens out with the least value that there is.
    real = (own.abs() < 1e4).all(dim=0)
    plain, backwards, misplaced = (logits[copy::3, real].double() for copy in range(3))
    own, eps = own[:, real].double(), torch.finfo(_coarsest_dtype(architecture.inner)).eps
    if not real.any():
        raise _UnfitError("its own logits are not finite")
    if logits[:, real].isnan().any():
        raise _UnfitError("its tokens also meet outside attention")
    # Measured against what wrong positions do, this holds in any precision.
    if (backwards.flip(0) - plain).norm() > (misplaced - plain).norm() / 8 + 1e-5 * plain.norm():
        raise _UnfitError("a token's logits depend on its place in the row")
    spread = (own - own.mean(dim=-1, keepdim=True)).norm()
    if not (plain - own).norm() <= eps**0.5 * spread + 2 * eps * own.norm():
        raise _UnfitError("packed tokens give other logits than its own")
