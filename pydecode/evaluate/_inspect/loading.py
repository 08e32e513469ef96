"""A provider's model args, and the model that they name."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

import torch
import transformers

from pydecode._inputs.runner_options import read_batch_size, read_cache_mib, read_runner
from pydecode._inputs.scalars import boolean, show
from pydecode._inputs.tokenizer import Tokenizer, check_tokenizer
from pydecode.evaluate._inspect.settings import checked_settings
from pydecode.evaluate._named_models import load_named_model
from pydecode.evaluate._running.spec import CONTRASTIVE, LOADING
from pydecode.hf._model.loading import load_draft

_ENGINE = ("batch_size", "runner", "cache_mib")
_TEMPLATE = ("chat_template", "enable_thinking")
# Inspect's own provider for transformers has these second names.
_SYNONYMS = {"torch_dtype": "dtype", "tokenizer_path": "tokenizer"}
_OTHERS = ("model_path", "tokenizer", "use_chat_template", "draft", "amateur_revision")
_NAMES = frozenset({*LOADING, *CONTRASTIVE, *_ENGINE, *_TEMPLATE, *_OTHERS})


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelArgs:
    """What ``-M`` gives, checked before anything is loaded.

    Attributes
    ----------
    loading, engine : dict
        The options of `load_named_model`, and those of the engine but for its draft.
    settings : dict
        The keywords that every call starts from.
    """

    model: str
    tokenizer: str | None
    draft: object
    use_chat_template: bool
    loading: dict[str, Any]
    engine: dict[str, Any]
    settings: dict[str, Any]

    @classmethod
    def read(cls, model_name: str, token: str | None, given: Mapping[str, Any]) -> Self:
        """Sort the model args. `token` is for the Hugging Face Hub."""
        args = {name: value for name, value in given.items() if value is not None}
        for synonym, name in _SYNONYMS.items():
            if synonym in args:
                if name in args:
                    raise ValueError(f"{name} and {synonym} are one model arg: pass only one.")
                args[name] = args.pop(synonym)

        settings = {name: value for name, value in args.items() if name not in _NAMES}
        settings = checked_settings(settings, "its model args", _NAMES)
        use_chat_template = boolean("use_chat_template", args.get("use_chat_template", True))
        template_options = {name: args[name] for name in _TEMPLATE if name in args}
        template_options |= settings.get("chat_template_kwargs", {})
        if "chat_template" in template_options and not use_chat_template:
            raise ValueError("chat_template has no effect with use_chat_template=false.")
        if not isinstance(template_options.get("chat_template", ""), str):
            raise TypeError(
                f"chat_template must be text, got {show(template_options['chat_template'])}. "
                "As -M reads YAML and splits at commas, give it in a file with --model-config."
            )
        settings["chat_template_kwargs"] = template_options

        loading_names = (*LOADING, *CONTRASTIVE, "amateur_revision")
        loading = {name: args[name] for name in loading_names if name in args}
        loading.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
        trusts = loading.get("trust_remote_code", False)
        loading["trust_remote_code"] = boolean("trust_remote_code", trusts)
        if token is not None:
            loading["token"] = token

        read_batch_size(args.get("batch_size"))
        read_runner(args.get("runner"))
        read_cache_mib(args.get("cache_mib"))
        return cls(
            model=os.fspath(args.get("model_path", model_name)),
            tokenizer=args.get("tokenizer"),
            draft=args.get("draft"),
            use_chat_template=use_chat_template,
            loading=loading,
            engine={name: args[name] for name in _ENGINE if name in args},
            settings=settings,
        )

    def load(self) -> tuple[Any, Tokenizer, Any]:
        """Return the model, its tokenizer and its draft."""
        model, tokenizer = load_named_model(self.model, **self.loading)
        if self.tokenizer is not None:
            auto_tokenizer: Any = transformers.AutoTokenizer
            options = {name: self.loading.get(name) for name in ("token", "trust_remote_code")}
            tokenizer = check_tokenizer(auto_tokenizer.from_pretrained(self.tokenizer, **options))
        return model, tokenizer, load_draft(self.draft, tokenizer, self.loading)
