"""The model that a run or a command names: one transformers model, or an expert and an amateur."""

from typing import Any

from pydecode._inputs.tokenizer import Tokenizer
from pydecode.contrastive import Contrastive
from pydecode.hf._model.loading import check_same_tokens, load_pretrained


def load_named_model(
    name: str,
    *,
    amateur: str | None = None,
    amateur_revision: str | None = None,
    contrastive_alpha: float | None = None,
    contrastive_beta: float | None = None,
    **options: Any,
) -> tuple[Any, Tokenizer]:
    """Return the model and tokenizer of a Hub name or a folder, contrasted with any `amateur`.

    The model is a transformers model or a `Contrastive`. `options` are `load_pretrained`'s.
    """
    contrast: dict[str, Any] = {}
    for key, value in (("alpha", contrastive_alpha), ("beta", contrastive_beta)):
        if value is None:
            continue
        if amateur is None:
            raise ValueError(f"contrastive_{key} has no effect without amateur.")
        contrast[key] = value

    model, tokenizer = load_pretrained(name, **options)
    if amateur is None:
        return model, tokenizer
    amateur_options: dict[str, Any] = options | {"revision": amateur_revision}
    amateur_model, amateur_tokenizer = load_pretrained(amateur, **amateur_options)
    check_same_tokens(repr(name), tokenizer, f"the amateur {amateur!r}", amateur_tokenizer)
    return Contrastive(model, amateur_model, **contrast), tokenizer
