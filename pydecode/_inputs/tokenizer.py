"""What pydecode uses of a transformers tokenizer, declared without importing transformers."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeGuard, TypeVar, overload

Value = TypeVar("Value")


class AddedToken(Protocol):
    """A token that a tokenizer looks for in a text before it splits the text."""

    content: str
    special: bool


class Tokenizer(Protocol):
    """A tokenizer of transformers, as pydecode calls it. `check_tokenizer` gives one this type.

    Attributes that only some tokenizers have, such as ``chat_template``, are read with `getattr`.
    """

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    pad_token_id: int | None
    unk_token_id: int | None
    all_special_tokens: list[str]
    all_special_ids: list[int]
    model_max_length: int
    truncation_side: str

    def __len__(self) -> int: ...

    def __call__(self, text: str = ..., **options: Any) -> Mapping[str, list[int]]:
        """Return a text's ``input_ids``, among other things."""

    def encode(
        self, text: str, *, add_special_tokens: bool = ..., verbose: bool = ...
    ) -> list[int]:
        """Return the ids of a text."""

    def decode(self, token_ids: list[int], *, clean_up_tokenization_spaces: bool = ...) -> str:
        """Return the text of some ids."""

    @overload
    def convert_ids_to_tokens(self, ids: int) -> str | bytes | None: ...

    @overload
    def convert_ids_to_tokens(self, ids: list[int]) -> list[str | bytes | None]: ...

    def get_vocab(self) -> dict[str, int]:
        """Return the id of each entry of the vocabulary."""

    def apply_chat_template(self, conversation: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        """Return a chat's text or its encoding, as the options ask."""

    def get_chat_template(self, chat_template: str | None, tools: object) -> str:
        """Return the code of the template that `apply_chat_template` would use."""


def check_tokenizer(tokenizer: object) -> Tokenizer:
    """Return a tokenizer of transformers, and refuse anything else."""
    if not _is_tokenizer(tokenizer):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {kind}.")
    return tokenizer


def _is_tokenizer(value: object) -> TypeGuard[Tokenizer]:
    return hasattr(value, "convert_ids_to_tokens")


def is_mistral_common(tokenizer: Tokenizer) -> bool:
    """Say whether it wraps mistral-common, which has no Jinja chat template and no added tokens."""
    return any(base.__name__.startswith("MistralCommon") for base in type(tokenizer).__mro__)


def added_tokens(tokenizer: Tokenizer) -> Mapping[int, AddedToken]:
    """Return a tokenizer's added tokens, by id."""
    if is_mistral_common(tokenizer):
        return {}
    return getattr(tokenizer, "added_tokens_decoder", {})


class TokenizerCache(Generic[Value]):
    """Keeps what `build` makes of each tokenizer, for as long as that tokenizer lives.

    A value is built again once the tokenizer's `version` differs: by default, when it has been
    given more tokens. A value must not refer to its tokenizer, or neither would ever be freed.
    """

    def __init__(
        self, build: Callable[[Tokenizer], Value], version: Callable[[Tokenizer], object] = len
    ) -> None:
        self._build = build
        self._version = version
        self._entries: weakref.WeakKeyDictionary[Tokenizer, tuple[object, Value]] = (
            weakref.WeakKeyDictionary()
        )

    def get(self, tokenizer: Tokenizer) -> Value:
        """Return the value for a tokenizer as it is now."""
        version = self._version(tokenizer)
        if tokenizer in self._entries:
            cached_version, value = self._entries[tokenizer]
            if cached_version == version:
                return value
        value = self._build(tokenizer)
        self._entries[tokenizer] = version, value
        return value
