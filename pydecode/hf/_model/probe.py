"""The probe: a trial on a few tokens of whether a model gives its own logits, packed or fused."""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from pydecode._engine.runners.layout import CacheLayout, PoolSizes
from pydecode._engine.runners.packing import NO_STATE, PackedInput
from pydecode._engine.runners.states import one_token_each
from pydecode._inputs.arrays import Array
from pydecode.errors import KernelError, is_out_of_memory
from pydecode.hf import _internals
from pydecode.hf._model import obstacles
from pydecode.hf._model.agreement import agree_up_to_rounding, most_tokens_agree, widened
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.attention import NO_WINDOW, AttentionSettings, LayerPools, MaskRule
from pydecode.hf._model.cache_pool import CachePool, LayerId
from pydecode.hf._model.packed import Arithmetic, PackedModel, single_sequence
from pydecode.hf._model.probed_state import ProbedState, compute_dtype, state_of
from pydecode.hf._model.seq2seq import FusedTwin, PooledDecoder
from pydecode.hf._model.torch_attention.choice import TorchAttention

_PROBE_LENGTH = 5
# The arguments of attention that the pool follows, or that transformers' own functions pass over.
_KNOWN_ARGUMENTS = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids"),
    *("cache_position", "return_dict"),
}
# The copies of one sequence that `_read_four_copies` reads.
_SPACED, _POISONED, _MISPLACED, _CLOSE = range(4)


class ProbeResult(NamedTuple):
    """What the probe has learnt about a model that can be packed."""

    layout: CacheLayout
    can_fuse: bool  # it has a fused form, which gives the logits of its own layers


# For each model, its state when it was last probed, and the verdict.
_PROBED = weakref.WeakKeyDictionary[Module, tuple[ProbedState, str | ProbeResult]]()
_PROBED_SEQ2SEQ = weakref.WeakKeyDictionary[Module, tuple[ProbedState, bool]]()


class _CannotPackError(Exception):
    """Its message says why a model cannot be packed."""


def probe(architecture: Architecture, *, in_core: bool) -> str | ProbeResult:
    """Return why a model cannot be packed, or else how it can."""
    model = architecture.inner
    state = state_of(model, in_core)
    if model in _PROBED:
        earlier_state, earlier_verdict = _PROBED[model]
        if earlier_state == state:
            return earlier_verdict

    gpus = [model.device] if model.device.type == "cuda" else []
    verdict: str | ProbeResult
    try:
        # A model in training mode may draw random numbers, which must not move the user's stream.
        with torch.no_grad(), torch.random.fork_rng(gpus, enabled=model.training):
            verdict = _run_probe(architecture, in_core)
    except _CannotPackError as error:
        verdict = str(error)
    except Exception as error:
        verdict = f"packed tokens raise {type(error).__name__}"
        if is_out_of_memory(error):  # which may pass, and so is not remembered
            return verdict
    _PROBED[model] = state, verdict
    return verdict


def can_fuse_seq2seq(architecture: Architecture) -> bool:
    """Say whether an encoder-decoder model has a fused form, which gives its own logits."""
    model = architecture.inner
    if not obstacles.has_stock_attention(model):
        return False
    state = state_of(model, in_core=True)
    if model not in _PROBED_SEQ2SEQ or _PROBED_SEQ2SEQ[model][0] != state:
        try:
            with torch.no_grad(), torch.random.fork_rng([], enabled=model.training):
                _PROBED_SEQ2SEQ[model] = state, _fused_seq2seq_agrees(architecture)
        except Exception:  # another release's model, or a passing lack of memory
            return False
    return _PROBED_SEQ2SEQ[model][1]


def _fused_seq2seq_agrees(architecture: Architecture) -> bool:
    twin = FusedTwin(architecture.inner, architecture.model)
    if twin.fused is None:
        return False
    ids = _probe_ids(architecture)
    prompt = architecture.tensor(ids[None])
    decoder_ids = ids[None, ::-1] % (architecture.target_vocab_size or _PROBE_LENGTH)
    expected = architecture.run(
        keep=0, input_ids=prompt, decoder_input_ids=torch.from_numpy(decoder_ids), use_cache=False
    ).logits[0]
    states = twin.get_encoder()(input_ids=prompt, return_dict=True).last_hidden_state
    decoder = PooledDecoder(twin.fused, states, is_token=np.ones(prompt.shape, bool))
    logits = torch.cat([decoder.read(decoder_ids[:, [step]]) for step in range(len(ids))])
    return most_tokens_agree(logits, expected, architecture.inner.dtype)


def _run_probe(architecture: Architecture, in_core: bool) -> ProbeResult:
    """Try the model, and raise `_CannotPackError` at the first check that it fails."""
    model = architecture.inner
    ids = _probe_ids(architecture)
    pool = _InspectingPool(is_eager=_internals.attention_name(model) == "eager")
    packed_model = PackedModel(architecture, pool, Arithmetic(in_core))
    logits = _read_four_copies(architecture, packed_model, pool, ids)
    if not pool.windows and not packed_model.is_recurrent:
        raise _CannotPackError("it does not use transformers' AttentionInterface")
    if set(pool.windows) != obstacles.cache_windows(model, packed_model.is_recurrent):
        raise _CannotPackError("its cache and its masks have different windows")
    if len(logits) != 3 * len(ids):  # the output layer's hook has not picked the wanted tokens
        raise _CannotPackError("its logits do not come from its output layer")
    nudged_logits = functools.partial(_nudged_logits, architecture, ids, in_core)
    _check_logits(logits, _stock_logits(architecture, ids), nudged_logits, compute_dtype(model))
    can_fuse = in_core and _can_fuse(architecture, ids, pool.windows, logits[-len(ids) :])
    return ProbeResult(pool.layout_within(architecture.context_length), can_fuse)


def _probe_ids(architecture: Architecture) -> Array:
    """Return a few token ids from the middle of the vocabulary, away from the special ones."""
    vocab_size = architecture.vocab_size or _PROBE_LENGTH
    length = min(_PROBE_LENGTH, architecture.context_length or _PROBE_LENGTH)
    return (vocab_size // 3 + 7 * np.arange(length)) % vocab_size


def _read_four_copies(
    architecture: Architecture, model: PackedModel, pool: "_InspectingPool", ids: Array
) -> Tensor:
    """Read four copies of a sequence as one row. The tokens of the first three take turns.

    - The spaced copy is read as any sequence is.
    - The poisoned copy has NaN as its embeddings. That shows where tokens meet in ways that the
      twin has not replaced, even through weights that are still 0.
    - The misplaced copy comes in order, but the model is told that its positions run backwards.
      That shows how much wrong positions would matter.
    - The close copy comes last, in one piece. That must not matter.

    Return the logits of the spaced and misplaced copies, which take turns, and of the close one.
    """
    length = len(ids)
    steps = np.arange(length, dtype=np.int32)
    copies = np.concatenate([np.tile(np.arange(_CLOSE), length), np.full(length, _CLOSE)])
    positions = np.concatenate([steps.repeat(_CLOSE), steps])
    places = np.arange(len(copies), dtype=np.int32)
    poisoned_places = architecture.tensor(places[copies == _POISONED])
    told_positions = np.where(copies == _MISPLACED, length - 1 - positions, positions)
    pool.position_ids = torch.from_numpy(told_positions).long()

    def poison(module: Module, inputs: object, embeddings: Tensor) -> Tensor:
        return embeddings.index_fill(1, poisoned_places, torch.nan)

    def misplace(module: Module, args: object, kwargs: dict[str, Any]) -> None:
        if "position_ids" in kwargs:
            kwargs["position_ids"][0] = pool.position_ids

    model.twin.get_input_embeddings().register_forward_hook(poison)
    model.twin.register_forward_pre_hook(misplace, with_kwargs=True)
    states = copies.astype(np.int32)  # each copy has slots and a state of its own
    # So has each token a table of them. Then all are read alike, and torch rounds them alike.
    slots = states[:, None] * length + steps
    packed = PackedInput(
        tokens=ids[positions],
        positions=positions,
        starts=places * length,
        slots=slots.ravel(),
        wanted=places[copies != _POISONED],
        segments=one_token_each(np.where(positions == 0, NO_STATE, states), states),
    )
    logits = model.read(packed)
    assert isinstance(logits, Tensor)  # nothing has asked to defer them
    return logits


def _stock_logits(architecture: Architecture, ids: Array) -> Tensor:
    """Return the logits of every position, from the user's model with no cache."""
    inputs = {"input_ids": architecture.tensor(ids[None])}
    if "attention_mask" in architecture.parameters:
        # With no mask and no cache, transformers 4 builds a mask that overrides `is_causal`.
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    logits: Tensor = architecture.run(keep=0, use_cache=False, **inputs).logits[0]
    return logits


def _nudged_logits(architecture: Architecture, ids: Array, in_core: bool) -> Tensor:
    """Return the packed logits of every position, with each embedding value off by one rounding."""
    epsilon = torch.finfo(compute_dtype(architecture.inner)).eps

    def nudge(module: Module, inputs: object, embeddings: Tensor) -> Tensor:
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), embeddings.shape)
        factors = torch.from_numpy(1 + epsilon * signs).to(embeddings)
        return embeddings * factors

    model = PackedModel(architecture, CachePool(0), Arithmetic(in_core))
    model.twin.get_input_embeddings().register_forward_hook(nudge)
    logits = model.read(single_sequence(ids, wanted_count=len(ids)))
    assert isinstance(logits, Tensor)
    return logits


def _check_logits(
    packed_logits: Tensor,
    stock_logits: Tensor,
    nudged_logits: Callable[[], Tensor],
    dtype: torch.dtype,
) -> None:
    """Compare the logits of `_read_four_copies` with each other, and with the model's own."""
    # A model may rule tokens out with the least value that there is.
    is_allowed = (stock_logits.abs() < 1e4).all(dim=0)
    if not is_allowed.any():
        raise _CannotPackError("its own logits are not finite")
    if packed_logits[:, is_allowed].isnan().any():
        raise _CannotPackError("its tokens also meet outside attention")
    stock = widened(stock_logits[:, is_allowed])
    in_turns, close = widened(packed_logits[:, is_allowed]).tensor_split([2 * len(stock)])
    plain, misplaced = in_turns[0::2], in_turns[1::2]

    # Measured against what wrong positions do, this holds in any precision.
    effect_of_places = (close - plain).norm()
    effect_of_positions = (misplaced - plain).norm()
    if effect_of_places > effect_of_positions / 8 + 1e-5 * plain.norm():
        raise _CannotPackError("a token's logits depend on its place in the row")

    if agree_up_to_rounding(plain, stock, dtype):
        return
    if dtype.itemsize == 2:
        # Rounding now and then sends one token to another expert.
        if most_tokens_agree(plain, stock, dtype):
            return
        # Deep layers with sharp attention magnify it, so see how much they make of one rounding.
        effect_of_rounding = (widened(nudged_logits()[:, is_allowed]) - plain).norm()
        spread = (stock - stock.mean(dim=-1, keepdim=True)).norm()
        if (plain - stock).norm() <= min(2 * effect_of_rounding, spread / 2):
            return
    raise _CannotPackError("packed tokens give other logits than its own")


def _can_fuse(architecture: Architecture, ids: Array, windows: list[int], expected: Tensor) -> bool:
    """Say whether the model has a fused form, with the windows and logits of its own layers."""
    model = PackedModel(architecture, CachePool(0), Arithmetic(in_core=True, fuses=True))
    if model.fused is None or model.fused.windows != windows:
        return False
    try:
        logits = model.read(single_sequence(ids, wanted_count=len(ids)))
    except (AttributeError, IndexError, TypeError, KernelError):  # another release's model
        return False
    assert isinstance(logits, Tensor)
    return most_tokens_agree(logits, expected, architecture.inner.dtype)


class _InspectingPool(CachePool):
    """Checks what each layer asks of attention, since a few tokens cannot show all of that."""

    position_ids: Tensor  # as the model gets them

    def __init__(self, *, is_eager: bool) -> None:
        super().__init__(budget=0)
        self._is_eager = is_eager
        self.windows: list[int] = []  # of the layers that have attended, in turn
        self._token_bytes = collections.Counter[int]()  # by window

    def layout_within(self, context_length: int | None) -> CacheLayout:
        """Return the model's layout. A window that no row can outgrow counts as none."""
        windows = [one for one in self._token_bytes if one < (context_length or NO_WINDOW)]
        window_bytes = sum(self._token_bytes[window] for window in windows)
        slot_bytes = self._token_bytes.total() - window_bytes
        entry_bytes = PoolSizes(slot_bytes, window_bytes, self.states.state_bytes)
        return CacheLayout(entry_bytes, max(windows, default=0))

    def _pools_for(
        self, layer_id: LayerId, keys: Tensor, values: Tensor, window: int
    ) -> LayerPools:
        self._token_bytes[window] += keys[:, 0].nbytes + values[:, 0].nbytes
        return super()._pools_for(layer_id, keys, values, window)

    def attend(
        self,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        scaling: float | None = None,
        **options: Any,
    ) -> Tensor:
        for name, option in options.items():
            if name not in _KNOWN_ARGUMENTS and (isinstance(option, Tensor) or option):
                raise _CannotPackError(f"its attention takes {name}")
        if not _is_causal(attention_mask, self.position_ids):
            raise _CannotPackError("its attention has a mask of its own")
        settings = self.settings(query.shape[-1], attention_mask, scaling, options)
        self.windows.append(settings.window)
        eager = obstacles.eager_attention(type(module)) if self._is_eager else None
        if eager is not None:
            attend_eagerly = functools.partial(eager, module, scaling=scaling, **options)
            _check_eager_attention(attend_eagerly, settings, query, key, value)
        return super().attend(module, query, key, value, attention_mask, scaling, **options)


def _is_causal(mask: MaskRule | Tensor | None, position_ids: Tensor) -> bool:
    """Say whether a token sees its window of those before it, and nothing else."""
    if mask is None:
        return True
    if isinstance(mask, MaskRule):
        return _is_causal_rule(mask, len(position_ids))
    # Older models make an additive mask themselves, from the places in the row alone, or from
    # those and `cache_position`.
    is_visible = (mask == 0).cpu()
    key_places = torch.arange(mask.shape[-1], device="cpu")
    query_places = key_places[: len(position_ids)]
    for last_visible in (query_places, query_places.maximum(position_ids)):
        if (is_visible == (key_places <= last_visible[:, None])).all():
            return True
    return False


def _is_causal_rule(rule: MaskRule, row_length: int) -> bool:
    """Try a mask's function around several multiples of its window, where chunks would show."""
    window = min(rule.window, 2**20)
    positions = []
    for centre in (0, window, 2 * window, 3 * window + window // 2):
        positions += [max(centre - 1, 0), centre, centre + 1]
    try:
        return _is_causal_at(rule, positions)
    except IndexError:  # it looks each token up, as to see if that is part of an image
        return _is_causal_at(rule, list(range(row_length)))


def _is_causal_at(rule: MaskRule, positions: list[int]) -> bool:
    keys = torch.tensor([positions], device="cpu")
    queries = keys.T
    row = head = keys.new_zeros(())
    distance = queries - keys
    expected = (distance >= 0) & (distance < rule.window)
    return bool((rule.function(row, head, queries, keys).cpu() == expected).all())


def _check_eager_attention(
    attend_eagerly: Callable[..., Any],
    settings: AttentionSettings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
) -> None:
    """Compare a model's eager attention with ours, on random float32 vectors of the same heads.

    That finds a setting which the function reads from its module. In the model's own pass, rounding
    or small weights could hide it.
    """
    random = np.random.default_rng(0)

    def random_like(states: Tensor) -> Tensor:
        _, heads, _, head_dim = states.shape
        noise = random.standard_normal((heads, _PROBE_LENGTH, head_dim), np.float32)
        return torch.from_numpy(noise).to(query.device)

    queries, keys, values = random_like(query), random_like(key), random_like(value)
    mask = torch.full((1, 1, _PROBE_LENGTH, _PROBE_LENGTH), -1e9, device=query.device).triu(1)
    expected = attend_eagerly(queries[None], keys[None], values[None], mask)[0][0]

    packed = single_sequence(np.arange(_PROBE_LENGTH), wanted_count=_PROBE_LENGTH)
    actual = TorchAttention(packed).attend(
        queries, None, LayerPools(keys, values), settings._replace(window=NO_WINDOW)
    )
    if (actual - expected).norm() > expected.norm() / 50:
        raise _CannotPackError("its attention has settings of its own")
