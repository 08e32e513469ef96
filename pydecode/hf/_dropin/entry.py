"""The public functions: generate, patch and unpatch."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from pydecode.hf._dropin.extras import Extras
from pydecode.hf._dropin.views import Views

_STREAMER_POSITION = 7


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
    _check_model(model)
    streamer = args[_STREAMER_POSITION] if len(args) > _STREAMER_POSITION else None
    streamer = kwargs.get("streamer", streamer)
    try:
        views = Views(model, is_patch=_is_patch)
        return views.generate(Extras(kwargs, views.named_arguments), args, kwargs)
    except BaseException:
        # Its reader, often in another thread, would wait for ever.
        if streamer is not None:
            with contextlib.suppress(Exception):
                streamer.end()
        raise


# A pickle of a patched model names this function, so it must be the public name.
generate.__module__ = "pydecode.hf"


def patch(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Make ``model.generate`` pydecode's `generate`, for pipelines and trainers too.

    Only this model changes, and it still copies, pickles and saves. As a context manager, it
    gives the model, and leaves it as it was found.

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
    vars(model)["generate"] = functools.partial(generate, model)
    return _until_exit(model, was_patched=previous is not None)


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
def _until_exit(model: Any, was_patched: bool) -> Iterator[Any]:
    try:
        yield model
    finally:
        if not was_patched:
            unpatch(model)


def _is_patch(function: object) -> bool:
    return isinstance(function, functools.partial) and function.func is generate


def _check_model(model: Any) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "generate"):
        hint = "Pass its .model." if hasattr(model, "model") else "Try AutoModelForCausalLM."
        raise TypeError(
            f"model must be a transformers model that has generate(), got "
            f"{type(model).__name__}. {hint}"
        )
