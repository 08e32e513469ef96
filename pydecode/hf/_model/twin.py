"""A twin of a model: copies of its modules around the same weights.

A call is free to change a twin's `forward`s, hooks and attention, and the user's model stays as
it was.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch.nn import Module
from transformers import PretrainedConfig, PreTrainedModel

from pydecode._engine.team import whole_team
from pydecode.hf import _internals
from pydecode.hf._model import kernels
from pydecode.hf._model.snapshot import Snapshot
from pydecode.hf._model.towers import towers_of

_ModuleT = TypeVar("_ModuleT", bound=Module)

# A twin has its own copy of these, so that what is added to them never reaches the model.
_UNSHARED_DICTS = (
    "_buffers",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)


def twin_of(
    model: _ModuleT, *, with_kernels: bool, attention: str | None = None, coarse: bool = False
) -> _ModuleT:
    """Return a twin. `attention` names a function in transformers' ``AttentionInterface``.

    A twin with an attention of its own reads only text. It refers to the model's own towers, which
    are not among its `modules()`. The linear kernels of a `coarse` twin hold 4-bit copies of their
    weights. Stacked experts stay as they are.
    """
    towers = [] if attention is None else towers_of(model)
    return _TwinBuilder(with_kernels, attention, coarse, towers).twin_of(model)


class _TwinBuilder:
    """Copies a tree of modules. What occurs in it twice is copied once, and stays shared."""

    def __init__(
        self, with_kernels: bool, attention: str | None, coarse: bool, towers: list[Module]
    ) -> None:
        self._with_kernels = with_kernels
        self._attention = attention
        self._coarse = coarse
        self._towers = towers
        # The copy of each module and config, by the original's id. It is also deepcopy's memo.
        self._copies: dict[int, Any] = {}

    def twin_of(self, module: _ModuleT) -> _ModuleT:
        twin: _ModuleT | None = self._copies.get(id(module))
        if twin is not None:
            return twin
        _unmerge_disabled_adapter(module)
        twin = self._copies[id(module)] = object.__new__(type(module))

        attributes = vars(twin)
        attributes.update(vars(module))
        attributes.pop("forward", None)  # a trainer's wrapper, which would call the model itself
        for name in _UNSHARED_DICTS:
            attributes[name] = attributes[name].copy()
        children = {
            name: None if child is None else self.twin_of(child)
            for name, child in module._modules.items()
            if child not in self._towers
        }
        attributes["_modules"] = children
        # As plain attributes, these are found without a call of `Module.__getattr__`.
        attributes.update(module._modules | children)
        attributes.update(module._parameters)

        if self._with_kernels:
            kernel = kernels.kernel_for(module)
            if self._coarse and isinstance(kernel, kernels.LinearKernel):
                kernel = kernel.coarse()
            if kernel is not None:
                attributes["forward"] = kernel
        if self._attention is not None:
            self._switch_attention(attributes, self._attention)
        return twin

    def _switch_attention(self, attributes: dict[str, Any], attention: str) -> None:
        """Give a twin's module a config that names another attention function."""
        if attributes.get("gradient_checkpointing"):
            attributes["gradient_checkpointing"] = False
        config = attributes.get("config")
        if isinstance(config, PretrainedConfig):
            is_first_use = id(config) not in self._copies
            attributes["config"] = copy.deepcopy(config, self._copies)
            if is_first_use:
                _internals.set_attention_name(attributes["config"], attention)


def _unmerge_disabled_adapter(module: Any) -> None:
    """Do now what a PEFT layer would do in mid-step, when the kernels hold its weights."""
    if vars(module).get("merged_adapters") and getattr(module, "disable_adapters", False):
        module.unmerge()


class KernelTwin:
    """Stands in for a model that is not packed, and calls a twin of it that has the kernels.

    Once the model has changed, the twin is out of date, and the model itself is called.
    `wrapper` is what the user passed, such as a PEFT model, which hands every argument on.
    """

    def __init__(self, model: PreTrainedModel, wrapper: Module | None = None) -> None:
        self._model = model
        self._wrapper = model if wrapper is None else wrapper
        self._snapshot = Snapshot(self._wrapper)
        self._twin = twin_of(model, with_kernels=True)

    def __call__(self, **inputs: Any) -> Any:
        if self._snapshot.differs():
            return self._wrapper(**inputs)
        # torch's attention waits for all threads in each layer, so a smaller team only loses.
        with whole_team():
            return self._twin(**inputs)

    @property
    def current(self) -> Any:
        """The twin, or the model if that has changed. Use it at once."""
        return self._model if self._snapshot.differs() else self._twin

    def get_encoder(self, *args: Any, **kwargs: Any) -> Any:
        """Return the encoder of `current`."""
        return self.current.get_encoder(*args, **kwargs)

    def __reduce__(self) -> tuple[Callable[..., object], tuple[Module, ...]]:
        """Let a copy make a twin of its own, since the kernels point at this model's weights."""
        if self._snapshot.differs():  # the model may no longer allow a twin, so just call it
            return functools.partial, (self._wrapper,)
        return KernelTwin, (self._model, self._wrapper)
