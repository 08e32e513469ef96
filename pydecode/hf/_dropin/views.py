"""Views of a model: objects that share its weights and attributes, but have other methods.

With a view, a call can override parts of ``generate()`` without changing the model.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.nn import Module
from transformers import GenerationMixin

# The parameters of generate(), without `self` and `**kwargs`.
_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


def by_name(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
    """Return all arguments of a call of ``generate()`` as keywords."""
    return {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}


def view_of(model: object, bases: tuple[type, ...], state: object) -> Any:
    """Return an object of these bases that shares the model's attributes.

    The view alone has `state`, as ``_pydecode``, so calls in several threads don't meet.
    """
    model_class: type = type(model)
    view: Any = object.__new__(_view_class(model_class, bases))
    object.__setattr__(view, "__dict__", vars(model))
    object.__setattr__(view, "_pydecode", state)
    return view


@functools.cache
def _view_class(model_class: type, bases: tuple[type, ...]) -> type:
    # transformers looks some things up by a class's name and module.
    namespace = {
        "__slots__": ("_pydecode",),
        "__module__": model_class.__module__,
        "__qualname__": model_class.__qualname__,
    }
    return type(model_class.__name__, bases, namespace)


def with_children(module: Module, children: Mapping[str, Module]) -> Module:
    """Return a shallow copy of a module with some children replaced, and without any patch."""
    shallow_copy = object.__new__(type(module))
    attributes = vars(shallow_copy)
    attributes.update(vars(module))
    attributes.pop("generate", None)
    attributes["_modules"] = module._modules | dict(children)
    return shallow_copy


def with_base_generate(model: Module, base_generate: Callable[[dict[str, Any]], object]) -> Any:
    """Return a view whose overrides of ``generate()`` lead to this function of the keywords."""
    return view_of(model, (_WithoutPatch, type(model), _BaseGenerate), base_generate)


class _WithoutPatch:
    """Hides a patch, which would start the call again: a property beats an instance's attribute."""

    @property
    def generate(self) -> Any:
        return super().generate  # type: ignore[misc]


class _BaseGenerate(GenerationMixin):
    """Comes just before GenerationMixin, and so after the model's own overrides."""

    _pydecode: Callable[[dict[str, Any]], object]

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        is_given_twice = not kwargs.keys().isdisjoint(_POSITIONAL[: len(args)])
        if is_given_twice or len(args) > len(_POSITIONAL):
            inspect.signature(GenerationMixin.generate).bind(self, *args, **kwargs)  # raises
        return self._pydecode(by_name(args, kwargs))
