"""Reaching the base ``generate()``, through whatever stands in front of it.

Whisper overrides it and calls it inside; PEFT and BLIP-2 call that of a model that they hold.
Their code runs as it is, on a view in which the base method is pydecode's.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from pydecode.hf._dropin import routing
from pydecode.hf._dropin.extras import Extras

_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


class _Unpatched:
    """Hides a patch, which would start the call again."""

    @property
    def generate(self) -> Any:
        return super().generate  # type: ignore[misc]


class _Base(GenerationMixin):
    """Comes just before GenerationMixin, and so after the model's own overrides."""

    _pydecode: Callable[..., Any]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(_POSITIONAL) or kwargs.keys() & _POSITIONAL[: len(args)]:
            inspect.signature(GenerationMixin.generate).bind(self, *args, **kwargs)  # raises
        return self._pydecode(dict(zip(_POSITIONAL, args, strict=False)) | kwargs)


class Views:
    """One call's view of a model.

    `named_arguments` are those that the overrides of ``generate()`` name.
    """

    def __init__(self, model: Any, is_patch: Callable[[object], bool]) -> None:
        self.named_arguments: set[str] = set()
        self._model = model
        self._is_patch = is_patch
        self._replaced = False
        self._reached = False
        self._view = self._view_of(model)

    def generate(self, extras: Extras, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the view's ``generate``."""
        self._extras = extras
        if self._replaced:
            routing.hand_back("a generate() that something else has replaced", extras)
        try:
            result = self._view.generate(*args, **kwargs)
        finally:
            del self._view  # a cycle, which would keep the model alive until it is collected
        if not self._reached and not self._replaced:
            routing.hand_back(f"the own decoding loop of {type(self._model).__name__}", extras)
        return result

    def _run(self, model: Any, kwargs: dict[str, Any]) -> Any:
        self._reached = True
        return routing.run(model, self._extras, kwargs)

    def _view_of(self, module: Any) -> Any:
        """Return a module's view, or the module if nothing in it generates."""
        own = vars(module).get("generate")
        if own is not None and not self._is_patch(own):
            self._replaced = True
            return module
        kind = type(module)
        method = getattr(kind, "generate", None)
        children = {}
        if method is not GenerationMixin.generate:
            if method is not None:
                self.named_arguments.update(inspect.signature(method).parameters)
            for name, child in module._modules.items():
                if _may_generate(child) and (view := self._view_of(child)) is not child:
                    children[name] = view
        if children or (own is not None and not isinstance(module, GenerationMixin)):
            attributes = {k: v for k, v in vars(module).items() if k != "generate"}
            holder = object.__new__(kind)
            vars(holder).update(attributes, _modules=module._modules | children)
        else:
            holder = module
        if not isinstance(module, GenerationMixin):
            return holder
        return routing.twin(holder, (_Unpatched, kind, _Base), functools.partial(self._run, module))


def _may_generate(module: torch.nn.Module | None) -> bool:
    # Wrappers hand the lookup on to the model that they hold.
    return hasattr(module, "generate")
