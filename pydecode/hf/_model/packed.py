"""A model that reads the tokens of many sequences as one row, with no padding.

It is a twin of the user's model, whose config names pydecode's attention. That attention lets each
token see only its own sequence, in the KV cache pool. Its convolutions and recurrences do likewise.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import Module

from pydecode._engine.runners.packing import NO_STATE, CoarseForecast, PackedInput, Segments
from pydecode._inputs.arrays import Array
from pydecode._inputs.logits import ModelOutput
from pydecode._rows.sketch import HeadLogits
from pydecode.errors import kernel_error
from pydecode.hf import _internals
from pydecode.hf._model.architecture import LOGITS_AT_ONCE, Architecture, output_layer
from pydecode.hf._model.attention import NO_WINDOW, MaskRule
from pydecode.hf._model.cache_pool import CachePool
from pydecode.hf._model.coarse_head import install_coarse_head
from pydecode.hf._model.deferred import install_deferred_head, join_logits
from pydecode.hf._model.forward_wrappers import WrapperAutocast
from pydecode.hf._model.fused import fused_decoder
from pydecode.hf._model.kernels import install_inline_kernels, own_mode, without_inline_kernels
from pydecode.hf._model.mid_call import changed_in_mid_call
from pydecode.hf._model.recurrent.layers import install_recurrences
from pydecode.hf._model.shared_layers import install_narrowing
from pydecode.hf._model.snapshot import Snapshot
from pydecode.hf._model.to_device import to_device
from pydecode.hf._model.twin import twin_of
from pydecode.hf._model.weight_sizes import WeightSizes

_ATTENTION_NAME = "pydecode"
# Tokens in one call: enough for the products to run at full speed. More would only take memory.
_MOST_TOKENS = {"cpu": 512}
_MOST_TOKENS_ELSEWHERE = 2048


@without_inline_kernels
def _attention_function(module: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Hand a call of attention to the twin's pool, which each of its modules has as `_pydecode`."""
    pool: CachePool = module._pydecode
    return pool.attend(module, *args, **kwargs), None  # it has no attention weights to give


def _mask_function(*, mask_function: Any, local_size: int | None = None, **_: object) -> MaskRule:
    """Stand in for the function with which transformers builds an attention mask."""
    return MaskRule(local_size or NO_WINDOW, mask_function)


_transformers: Any = transformers  # its registries have no annotations
_transformers.AttentionInterface.register(_ATTENTION_NAME, _attention_function)
_transformers.AttentionMaskInterface.register(_ATTENTION_NAME, _mask_function)


class Arithmetic(NamedTuple):
    """How much of a twin's work the core does."""

    in_core: bool  # attention, linear layers, activations and norms
    fuses: bool = False  # all layers in one call
    saves_launches: bool = False  # torch's attention would rather pad than make a further call


def single_sequence(tokens: Array, wanted_count: int) -> PackedInput:
    """Pack one sequence into the first slots. Its last `wanted_count` tokens need logits."""
    places = np.arange(len(tokens), dtype=np.int32)
    return PackedInput(
        tokens=tokens,
        positions=places,
        starts=np.zeros_like(places),
        slots=places,
        wanted=places[-wanted_count:],
        segments=Segments(*np.array([[len(tokens)], [NO_STATE], [0]], np.int32)),
    )


class _WantedTokens:
    """Drops the tokens that need no logits: before the output layer, or sooner if it can."""

    def __init__(self, pool: CachePool) -> None:
        self._pool = pool

    def begin(self, packed: PackedInput, places: Tensor) -> None:
        """Get ready for a call of the model. `places` is ``packed.wanted`` on its device."""
        self._wanted = packed.wanted
        self._places = places
        self._has_others = len(packed.wanted) < len(packed.tokens)

    def before_shared_layers(self) -> Tensor | None:
        """Return the places of the tokens that go on, unless all do."""
        if not self._has_others:
            return None
        if not len(self._wanted):  # layers take no empty row, so the first token stays for now
            self._pool.keep_only(np.zeros(1, np.int64))
            return self._places.new_zeros(1)
        self._pool.keep_only(self._wanted)
        self._has_others = False
        return self._places

    def before_output_layer(self, module: Module, inputs: tuple[Tensor, ...]) -> Tensor:
        """Be that layer's pre-hook."""
        hidden = inputs[0]
        return hidden[:, self._places.to(hidden.device)] if self._has_others else hidden


class PackedTwin:
    """A twin that attends in a pool, with fused layers if its arithmetic allows."""

    def __init__(
        self,
        architecture: Architecture,
        pool: CachePool,
        arithmetic: Arithmetic,
        *,
        coarse: bool = False,
    ) -> None:
        model = architecture.inner
        self.module = twin_of(
            model, with_kernels=arithmetic.in_core, attention=_ATTENTION_NAME, coarse=coarse
        )
        self.device = model.device
        self._pool = pool
        self._parameters = architecture.parameters
        self._autocast = WrapperAutocast(architecture)
        self._in_core = arithmetic.in_core

        self.head = output_layer(self.module)
        self.fused = fused_decoder(self.module) if arithmetic.fuses else None
        self.is_recurrent = self.fused is None and install_recurrences(self.module, pool.states)
        if self.fused is None:
            self._prepare_modules()
            if arithmetic.in_core:
                install_inline_kernels(self.module)

    def _prepare_modules(self) -> None:
        """Get the twin ready to run its own code."""
        for module in self.module.modules():
            attributes = vars(module)
            attributes["_pydecode"] = self._pool
            if "forward" in attributes and module is not self.head:
                # `Module.__call__` goes straight to this, without its search for hooks.
                attributes["_compiled_call_impl"] = attributes["forward"]
        self._wanted = _WantedTokens(self._pool)
        install_narrowing(self.module, self._wanted.before_shared_layers)
        self.head.register_forward_pre_hook(self._wanted.before_output_layer)

    @torch.inference_mode()
    def read(self, packed: PackedInput) -> Tensor:
        """Write the tokens' slots, and return the model's logits: ``[1, wanted, vocab]``."""
        self._pool.begin(packed)
        try:
            if self.fused is None:
                return self._call_module(packed)
            logits: Tensor = self.head(self.fused.read(packed, self._pool))
        except ValueError as error:  # the ids and lengths were checked before they came here
            raise kernel_error(error) from error
        except KeyboardInterrupt:
            own_mode.turn_off()
            raise
        return logits

    def _call_module(self, packed: PackedInput) -> Tensor:
        tables = packed.tokens[None], packed.positions[None], packed.wanted
        ids, positions, wanted = to_device(tables, self.device)
        self._wanted.begin(packed, wanted)
        inputs = {"attention_mask": torch.ones_like(ids)}
        if "position_ids" in self._parameters:
            inputs["position_ids"] = positions
        if "cache_position" in self._parameters:
            inputs["cache_position"] = positions[0]
        with self._autocast.for_twin(with_kernels=self._in_core):
            output = self.module(input_ids=ids, **inputs, use_cache=False, return_dict=True)
        logits: Tensor = output.logits
        return logits


class CoarseCopy:
    """A second twin, with its linear layers in 4 bits. It is the engine's `CoarseModel`.

    It borrows the model's other weights, so it is good only as long as `snapshot` is.
    """

    def __init__(
        self,
        architecture: Architecture,
        pool: CachePool,
        arithmetic: Arithmetic,
        snapshot: Snapshot,
    ) -> None:
        self._architecture = architecture
        self._pool = pool
        self._arithmetic = arithmetic
        self._snapshot = snapshot
        self._twin: PackedTwin | None = None

    @property
    def is_made(self) -> bool:
        """Whether it can read."""
        return self._twin is not None

    def is_outdated(self) -> bool:
        """Say whether the user's model has changed. An edit in place only spoils guesses."""
        return self._snapshot.differs()

    @functools.cached_property
    def forecast(self) -> CoarseForecast:
        """What to expect of it, by the sizes of the weights."""
        sizes = WeightSizes.of(self._architecture.inner)
        return sizes.coarse_forecast(fuses=self._arithmetic.fuses)

    def make(self) -> None:
        """Quantise the weights."""
        twin = PackedTwin(self._architecture, self._pool, self._arithmetic, coarse=True)
        install_coarse_head(twin.head, output_layer(self._architecture.inner))
        self._twin = twin

    def free(self) -> None:
        """Undo `make`."""
        self._twin = None

    def read(self, packed: PackedInput, /) -> Tensor:
        """Write the tokens' slots, and return the wanted logits."""
        assert self._twin is not None
        return self._twin.read(packed)[0]


class PackedModel:
    """A twin of a model, with its KV cache pool. It is the engine's `PooledModel`.

    When the user's model changes, `refresh` makes a new twin, which keeps the pool. It then calls
    `choose_again` for the new twin's arithmetic, which raises if the model can no longer be packed.
    """

    def __init__(
        self,
        architecture: Architecture,
        pool: CachePool,
        arithmetic: Arithmetic,
        choose_again: Callable[[], Arithmetic] | None = None,
    ) -> None:
        self.pool = pool
        self.layout = pool.layout
        self._architecture = architecture
        self._choose_again = choose_again
        self._may_defer = False
        self._make_twin(arithmetic)

    def _make_twin(self, arithmetic: Arithmetic) -> None:
        model = self._architecture.inner
        self._snapshot = Snapshot(self._architecture.model)
        # transformers' sdpa ignores a soft cap, and the twin must give the model's own logits.
        applies_softcap = _internals.attention_name(model) != "sdpa"
        self.pool.attach(
            in_core=arithmetic.in_core,
            applies_softcap=applies_softcap,
            saves_launches=arithmetic.saves_launches,
        )
        self._twin = PackedTwin(self._architecture, self.pool, arithmetic)
        self.twin = self._twin.module
        self.fused = self._twin.fused
        self.is_recurrent = self._twin.is_recurrent
        self._deferred_head = install_deferred_head(self._twin.head)
        self.coarse: CoarseCopy | None = None
        if arithmetic.in_core:
            self.coarse = CoarseCopy(self._architecture, self.pool, arithmetic, self._snapshot)

        self.most_tokens = _MOST_TOKENS.get(self._twin.device.type, _MOST_TOKENS_ELSEWHERE)
        self.most_wanted = max(LOGITS_AT_ONCE // (self._architecture.vocab_size or 1), 1)

    def defer(self, *, on: bool) -> None:
        """Say whether logits may be pending, as only tokens will be drawn from them."""
        self._may_defer = on

    def drop_sketch(self) -> None:
        """Forget the sketch of the output layer, as its weights may have been edited."""
        if self._deferred_head is not None:
            self._deferred_head.drop_sketch()

    def refresh(self) -> bool:
        """Catch up with the user's model, and say whether that has changed."""
        if self._snapshot.differs():
            assert self._choose_again is not None
            self._make_twin(self._choose_again())
            return True
        if self._snapshot.take_edits():  # the twin reads the edited weights where they lie
            self.drop_sketch()
            return True
        return False

    @torch.inference_mode()
    def read(self, packed: PackedInput, /) -> Tensor | HeadLogits:
        """Write the tokens' slots, and return the wanted logits, pending if `defer` allows."""
        if self._deferred_head is not None:
            self._deferred_head.begin(may_defer=self._may_defer)
        logits = self._twin.read(packed)
        if self._deferred_head is None:
            return logits[0]
        rows = self._deferred_head.end(logits)
        if rows is not None:
            return rows
        # The model changes its logits after all, so now it gets real ones.
        if self.is_recurrent:
            raise changed_in_mid_call("it changes its logits, and its state cannot go back a step")
        return self.read(packed)

    @torch.inference_mode()
    def copy_state(self, source: int, target: int, /) -> None:
        """Overwrite a recurrent state with another."""
        self.pool.states.copy(source, target)

    def clear(self) -> None:
        """Forget all slots."""
        self.pool.clear()

    def join(self, logits: list[ModelOutput], /) -> ModelOutput:
        """Return the rows of several results of `read` as one."""
        return join_logits(logits)
