"""`generate`, `patch` and `unpatch`."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from transformers import GenerationMixin

from pydecode.hf._dropin import defaults, routing, views
from pydecode.hf._dropin.extras import Extras

# A patch is a partial of `generate` with these two keywords, so a patched model's pickle has them.
# The first says that the call is the model's generate(), whatever has wrapped that since.
_AS_METHOD = "_pydecode_patch"
_DEFAULTS = "_pydecode_defaults"
# The ids of the modules whose replaced generate() is running, and may well call pydecode's.
_HANDED_TO = contextvars.ContextVar[frozenset[int]]("handed_to", default=frozenset())


def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do what ``model.generate(*args, **kwargs)`` does, with pydecode choosing the tokens.

    Every argument of transformers means what it means there, and the result has the same type.
    docs/transformers.md lists the differences. These keywords are added.

    Parameters
    ----------
    seed : int, one per prompt, or a generator, optional
        By default it comes from torch's generator, so ``set_seed`` makes a run repeatable.
    stream : int, or one per prompt, optional
        As for `pydecode.sample`.
    config : SamplingConfig, or one per prompt, optional
        Takes the place of the model's own sampling stages, and of the edits that it sets.
    penalize_padding : bool, default True
        Whether penalties and bans see left padding wherever those of transformers do.
    length_norm : {"power", "gnmt"}
        As for `pydecode.BeamSearch`.
    runner : {"auto", "packed", "kernels", "torch", "plain"}, optional
        As for `Model`.
    json_schema, regex, choices, repetition_detection : optional
        As for `pydecode.generate`. The first three need ``tokenizer``.
    **settings
        Any field of `SamplingConfig`. A number, or `max_new_tokens`, may be one per prompt.

    Examples
    --------
    >>> import pydecode.hf, torch, transformers
    >>> sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    >>> model = transformers.GPT2LMHeadModel(sizes).eval()
    >>> ids = torch.tensor([[464, 3797]])
    >>> pydecode.hf.generate(model, ids, max_new_tokens=3, do_sample=True, seed=0).shape
    torch.Size([1, 5])
    """
    return generate_with(model, args, kwargs, implied={})


# A pickle of a patched model names this function, so it must be the public name.
generate.__module__ = "pydecode.hf"


def generate_with(
    model: Any, args: Sequence[object], kwargs: dict[str, Any], implied: Mapping[str, object]
) -> Any:
    """Do `generate`, with an entry point's own defaults, `implied`, for the keywords it adds."""
    _check_model(model)
    streamer = views.by_name(args, kwargs).get("streamer")
    try:
        return _Interception().generate(model, args, kwargs, implied)
    except BaseException:
        # Its reader, often in another thread, would wait for ever.
        if streamer is not None:
            with contextlib.suppress(Exception):
                streamer.end()
        raise


def patch(model: Any, **settings: Any) -> contextlib.AbstractContextManager[Any]:
    """Make ``model.generate`` pydecode's `generate`, for pipelines and trainers too.

    Only this model changes, and it still copies, pickles and saves. As a context manager, it
    gives the model, and leaves it as it was found.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    **settings
        Defaults for its calls: any setting, generation option or keyword of `generate`. They
        override the model's generation config, and a call's own overrides them. A stage among them
        turns sampling on, unless the call says otherwise. They replace an earlier patch's.

    Examples
    --------
    >>> import pydecode.hf, torch, transformers
    >>> sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    >>> model = transformers.GPT2LMHeadModel(sizes).eval()
    >>> with pydecode.hf.patch(model):
    ...     model.generate(torch.tensor([[464]]), max_new_tokens=3, do_sample=True, seed=0).shape
    torch.Size([1, 4])
    """
    _check_model(model)
    previous = vars(model).get("generate")
    if previous is not None and not _is_patch(previous):
        raise ValueError(
            "something else has replaced this model's generate(), and patching would undo that. "
            "If that is what you want, run `del model.generate` first."
        )
    defaults.check(settings)
    keywords: dict[str, object] = {_AS_METHOD: True}
    if settings:
        keywords[_DEFAULTS] = settings
    vars(model)["generate"] = functools.partial(generate, model, **keywords)
    return _patched_until_exit(model, previous)


def unpatch(model: Any) -> None:
    """Give a model its own ``generate`` back. One that is not patched stays as it is.

    Examples
    --------
    >>> import pydecode.hf, transformers
    >>> sizes = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    >>> model = transformers.GPT2LMHeadModel(sizes)
    >>> _ = pydecode.hf.patch(model)
    >>> pydecode.hf.unpatch(model)
    >>> model.generate.__qualname__
    'GenerationMixin.generate'
    """
    _check_model(model)
    if _is_patch(vars(model).get("generate")):
        del vars(model)["generate"]


@contextlib.contextmanager
def _patched_until_exit(model: torch.nn.Module, previous_patch: object) -> Iterator[Any]:
    try:
        yield model
    finally:
        if previous_patch is None:
            unpatch(model)
        elif _is_patch(vars(model).get("generate")):
            vars(model)["generate"] = previous_patch


def _is_patch(function: object) -> TypeGuard[functools.partial[Any]]:
    return isinstance(function, functools.partial) and function.func is generate


def _check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        hint = "Pass its .model." if hasattr(model, "model") else "Try AutoModelForCausalLM."
        raise TypeError(
            f"model must be a transformers model that has generate(), got "
            f"{type(model).__name__}. {hint}"
        )


class _Interception:
    """Runs one call of a model's ``generate()``, and takes over where it reaches the base method.

    Whisper overrides that method and calls it inside; PEFT and BLIP-2 call that of a model that
    they hold. Their code runs as it is, on a view in which the base method is pydecode's.
    """

    def __init__(self) -> None:
        # What the walk over the modules finds:
        self._override_arguments: set[str] = set()  # those that overrides of generate() name
        self._replaced: set[int] = set()  # ids of modules whose generate() other code has replaced
        self._patch_defaults: dict[str, Any] = {}
        # The ids of modules whose replaced generate() has led here, and must not run again.
        self._already_running = set(_HANDED_TO.get())
        self._has_reached_base = False

    def generate(
        self,
        model: torch.nn.Module,
        args: Sequence[object],
        kwargs: dict[str, Any],
        implied: Mapping[str, object],
    ) -> Any:
        """Make the call."""
        if kwargs.pop(_AS_METHOD, False):
            self._already_running.add(id(model))
        self._patch_defaults = kwargs.pop(_DEFAULTS, {})
        view = self._view_of(model)
        if self._patch_defaults:
            kwargs |= defaults.added_to(views.by_name(args, kwargs), self._patch_defaults, model)
        self._extras = Extras(model, args, kwargs, self._override_arguments, implied)

        if self._replaced:
            routing.hand_back("a generate() that something else has replaced", self._extras)
        reset_token = _HANDED_TO.set(_HANDED_TO.get() | self._replaced)
        try:
            result = view.generate(*args, **kwargs)
        finally:
            _HANDED_TO.reset(reset_token)
        if not self._has_reached_base and not self._replaced:
            routing.hand_back(f"the own decoding loop of {type(model).__name__}", self._extras)
        return result

    def _base_generate(self, model: GenerationMixin, kwargs: dict[str, Any]) -> object:
        self._has_reached_base = True
        return routing.run(model, self._extras, kwargs)

    def _view_of(self, module: torch.nn.Module) -> Any:
        """Return a view of a module, or the module itself if nothing in it can be taken over."""
        on_instance = vars(module).get("generate")
        if _is_patch(on_instance):  # those of an outer patch come first
            self._patch_defaults = on_instance.keywords.get(_DEFAULTS, {}) | self._patch_defaults
        elif on_instance is not None and id(module) not in self._already_running:
            self._replaced.add(id(module))
            return module

        child_views = {}
        on_class = getattr(type(module), "generate", None)
        if on_class is not GenerationMixin.generate:
            if on_class is not None:
                self._override_arguments.update(inspect.signature(on_class).parameters)
            child_views = self._views_of_children(module)

        if isinstance(module, GenerationMixin):
            base_generate = functools.partial(self._base_generate, module)
            holder = views.with_children(module, child_views) if child_views else module
            return views.with_base_generate(holder, base_generate)
        if child_views or on_instance is not None:  # it is a wrapper
            return views.with_children(module, child_views)
        return module

    def _views_of_children(self, module: torch.nn.Module) -> dict[str, torch.nn.Module]:
        """Return the views of those of a module's children that have one, by name."""
        child_views = {}
        for name, child in module._modules.items():
            # A wrapper hands this lookup on to the model that it holds.
            if child is not None and hasattr(child, "generate"):
                view = self._view_of(child)
                if view is not child:
                    child_views[name] = view
        return child_views
