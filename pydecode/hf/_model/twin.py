"""A twin of a model: modules of its own around the same weights, which a call is free to change."""

import copy
import dataclasses
import itertools
from typing import Any

from transformers import PretrainedConfig

from pydecode import _core
from pydecode.hf import _internals
from pydecode.hf._model import kernels

# A twin has its own of these, so that what is hooked to it never reaches the model.
_HOOKS = [f"_forward{when}_hooks{how}" for when in ("", "_pre") for how in ("", "_with_kwargs")]
_WATCHED = ("_modules", "_parameters", "_buffers", *_HOOKS[::2])


def twin_of(model: Any, *, with_kernels: bool, attention: str | None = None) -> Any:
    """Return a twin. `attention` names a function in transformers' ``AttentionInterface``."""
    return _Copier(with_kernels, attention).copied(model)


@dataclasses.dataclass
class _Copier:
    with_kernels: bool
    attention: str | None
    memo: dict[int, Any] = dataclasses.field(default_factory=dict)

    def copied(self, module: Any) -> Any:
        if module is None or id(module) in self.memo:
            return self.memo.get(id(module))
        twin = self.memo[id(module)] = object.__new__(type(module))
        own = vars(twin)
        own.update(vars(module))
        own.update({name: own[name].copy() for name in ("_buffers", *_HOOKS)})
        own["_modules"] = {name: self.copied(child) for name, child in module._modules.items()}
        own.update(own["_modules"])  # where a lookup finds them sooner
        if self.with_kernels and (forward := kernels.forward_for(module)) is not None:
            own["forward"] = forward
        if self.attention is not None:
            if own.get("gradient_checkpointing"):
                own["gradient_checkpointing"] = False
            if isinstance(config := own.get("config"), PretrainedConfig):
                is_new, own["config"] = (
                    id(config) not in self.memo,
                    copy.deepcopy(config, self.memo),
                )
                if is_new:
                    _internals.set_attention(own["config"], self.attention)
        return twin


class Snapshot:
    """Tells whether a twin is out of date. A callback can switch an adapter, or add a hook."""

    def __init__(self, model: Any) -> None:
        attributes: list[Any] = list(map(vars, model.modules()))
        self._tables = (*attributes, *(own[name] for own in attributes for name in _WATCHED))
        self._values = tuple(itertools.chain.from_iterable(map(dict.values, self._tables)))

    def differs(self) -> bool:
        """Say whether a module has gained, lost or replaced anything."""
        return not _core.holds(self._tables, self._values)


class Faster:
    """Calls a twin that has the kernels, or the model itself once that has changed."""

    def __init__(self, model: Any) -> None:
        self._model, self._snapshot = model, Snapshot(model)
        self.twin = twin_of(model, with_kernels=True)

    def __call__(self, **inputs: Any) -> Any:
        return (self._model if self._snapshot.differs() else self.twin)(**inputs)

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the twin's encoder, which runs before anything can change."""
        return self.twin.get_encoder(*args, **kwargs)

    def __reduce__(self) -> Any:
        return Faster, (self._model,)
