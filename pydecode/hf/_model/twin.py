"""A twin of a model: modules of its own around the same weights, which a call is free to change."""

import copy
import dataclasses
import functools
from typing import Any

from transformers import PretrainedConfig

from pydecode.hf import _internals
from pydecode.hf._model import kernels
from pydecode.hf._model.snapshot import Snapshot

# A twin has its own of these, so that what is hooked to it never reaches the model.
_HOOKS = [f"_forward{when}_hooks{how}" for when in ("", "_pre") for how in ("", "_with_kwargs")]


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
        if vars(module).get("merged_adapters") and getattr(module, "disable_adapters", False):
            module.unmerge()  # PEFT would do it in mid-step, when the kernels hold the weights
        twin = self.memo[id(module)] = object.__new__(type(module))
        own = vars(twin)
        own.update(vars(module))
        own.update({name: own[name].copy() for name in ("_buffers", *_HOOKS)})
        own["_modules"] = {name: self.copied(child) for name, child in module._modules.items()}
        own.update(own["_modules"], **own["_parameters"])  # where a lookup finds them sooner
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


class Faster:
    """Calls a twin that has the kernels, or the model itself once that has changed.

    `wrapper` holds the model, and hands every argument on to it.
    """

    def __init__(self, model: Any, wrapper: Any = None) -> None:
        self._model, self._outer = model, model if wrapper is None else wrapper
        self._snapshot = Snapshot(self._outer)
        self._twin = twin_of(model, with_kernels=True)

    def __call__(self, **inputs: Any) -> Any:
        return (self._outer if self._snapshot.differs() else self._twin)(**inputs)

    @property
    def current(self) -> Any:
        """The twin or the model, for a call that follows at once."""
        return self._model if self._snapshot.differs() else self._twin

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder, for a call that follows at once."""
        return self.current.get_encoder(*args, **kwargs)

    def __reduce__(self) -> Any:
        if self._snapshot.differs():  # it may no longer allow a twin
            return functools.partial, (self._outer,)
        return Faster, (self._model, self._outer)
