"""A short trial of whether a model gives its own logits when its tokens are packed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pydecode._engine.tree import Piece
from pydecode.hf._model import support
from pydecode.hf._model.architecture import Architecture
from pydecode.hf._model.attention import NO_WINDOW
from pydecode.hf._model.packed import CachePool, PackedModel, Reach

_LENGTH = 5
# The arguments of attention that the pool follows, or that transformers' own functions pass over.
_KNOWN = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids"),
    *("cache_position", "return_dict"),
}


class _UnfitError(Exception):
    """Says why a model cannot be packed."""


class _WatchfulPool(CachePool):
    """Looks at what each layer asks of attention, which the probe is too short to show."""

    windows: frozenset[int] = frozenset()

    def attend(self, layer: int, query: Tensor, *arguments: Any, **options: Any) -> Tensor:
        mask = arguments[2] if len(arguments) > 2 else options["attention_mask"]
        for name, value in options.items():
            is_off = not isinstance(value, Tensor) and not value
            if not (is_off or name in _KNOWN or name == "attention_mask"):
                raise _UnfitError(f"its attention takes {name}")
        if not _is_causal(mask):
            raise _UnfitError("its attention has a mask of its own")
        self.windows |= {mask.window if isinstance(mask, Reach) else NO_WINDOW}
        return super().attend(layer, query, *arguments, **options)


def _is_causal(mask: Any) -> bool:
    """Say whether a token sees its window of those before it and nothing else, however far on."""
    if isinstance(mask, Reach):
        window = min(mask.window, 2**20)
        near = (0, window, 2 * window, 3 * window + window // 2)
        keys = torch.tensor([max(place + step, 0) for place in near for step in (-1, 0, 1)])
        distance, first = keys[:, None] - keys, torch.zeros((), dtype=torch.long)
        seen = mask.function(first, first, keys[:, None], keys[None])
        return bool((seen == (distance >= 0) & (distance < mask.window)).all())
    # Older models make their mask themselves, from the places in the row.
    return mask is None or bool(((mask == 0) == torch.ones_like(mask).tril().bool()).all())


@torch.no_grad()
def probe(architecture: Architecture, *, in_core: bool) -> str | int:
    """Return why a model cannot be packed, or else the bytes that a slot of its pool takes."""
    try:
        model = PackedModel(architecture, 0, in_core=in_core, pool=_WatchfulPool)
        _compare(architecture, model)
    except _UnfitError as error:
        return str(error)
    return sum(pool[:, 0].nbytes for pools in model.pool.layers.values() for pool in pools)


def _compare(architecture: Architecture, model: PackedModel) -> None:
    """Read four copies of a sequence in one row: plain, poisoned, backwards, and misplaced."""
    vocab = architecture.vocab_size or _LENGTH
    length = min(_LENGTH, architecture.context_length or _LENGTH)
    ids = np.array([(vocab // 3 + 7 * place) % vocab for place in range(length)])
    copies, steps = np.tile(np.arange(4, dtype=np.int32), length), np.arange(length).repeat(4)
    positions = np.where(copies == 2, length - 1 - steps, steps).astype(np.int32)
    slots, places = np.arange(4 * length, dtype=np.int32), np.arange(4 * length)

    def poison(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
        """NaN shows where tokens meet outside attention, even through weights that are still 0."""
        return embedded.index_fill(1, architecture.tensor(places[copies == 1]), torch.nan)

    def misplace(module: Any, inputs: Any, options: dict[str, Any]) -> None:
        options["position_ids"][0, 3::4] = options["position_ids"][0, 2::4]

    model.twin.get_input_embeddings().register_forward_hook(poison)
    model.twin.register_forward_pre_hook(misplace, with_kwargs=True)
    logits = model.read(
        Piece(ids[positions], positions, copies * length, slots, places[copies != 1])
    )
    assert isinstance(model.pool, _WatchfulPool)
    if not model.pool.windows:
        raise _UnfitError("it does not use transformers' AttentionInterface")
    if model.pool.windows != support.cache_windows(architecture.inner):
        raise _UnfitError("its cache and its masks have different windows")
    if len(logits) != 3 * length:
        raise _UnfitError("its logits do not come from its output layer")

    own = architecture.run(0, input_ids=architecture.tensor(ids[None]), use_cache=False).logits[0]
    # A model may rule tokens out with the least value that there is.
    real = (own.abs() < 1e4).all(dim=0)
    plain, backwards, misplaced = (logits[copy::3, real].double() for copy in range(3))
    own, eps = own[:, real].double(), torch.finfo(support.coarsest_dtype(architecture.inner)).eps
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
