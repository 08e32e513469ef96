"""The kinds of call option whose values have a form of their own, such as a JSON schema."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydecode import _core
from pydecode._inputs import json_files
from pydecode._inputs.fields import FLOAT32_MAX, is_empty, read_word, unquote
from pydecode._inputs.limits import check_text
from pydecode._inputs.option_kinds import (
    CallOption,
    FlagSyntax,
    NumberOption,
    WordOption,
    parse_json,
    parse_json_object,
)
from pydecode._inputs.scalars import integer, plain, real, show, suggest

EARLY_STOPPING = (False, True, "never")  # the core knows each by its index


class SeedOption(CallOption):
    """A seed. In Python it may be a generator too, so `read_seed` checks it there."""

    def from_file(self, value: object) -> int:
        number = unquote(value)
        if isinstance(number, float) and abs(number) >= 2**53:
            raise ValueError(
                f"{self.name} is {show(number)}, a float that may have lost its last digits. Write "
                "it as an integer; in a data frame with gaps, give its column the dtype 'Int64'."
            )
        # Other libraries' seeds may be signed.
        return integer(self.name, number, -(2**63), 2**64 - 1) % 2**64

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(self._parse, "N")

    def _parse(self, text: str) -> int:
        if not text.isdecimal() or int(text) >= 2**64:
            raise ValueError(f"must be a whole number from 0 to 2**64 - 1, got {text!r}")
        return int(text)


class StopOption(CallOption):
    """Stop strings. In Python, token sequences too."""

    is_text = True

    def is_absent(self, value: object) -> bool:
        # Only ``"stop": []`` asks for none, in place of the model's or the config's.
        if self.name == "stop" and value == []:
            return False
        return not self.from_file(value)

    def from_file(self, value: object) -> list[str]:
        strings = [value] if isinstance(value, str) else value
        if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
            raise TypeError(
                f"{self.name} must be a string or a list of strings, got {show(value)}."
            )
        return [string for string in strings if string]

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(self._parse, "TEXT", action="append")

    def _parse(self, text: str) -> str:
        if not text:
            raise ValueError("must not be empty")
        return text


class JsonSchemaOption(CallOption):
    """A JSON schema: a dict, its JSON text or a pydantic model."""

    _OPENAI_WRAPPER = frozenset(("name", "description", "schema", "strict"))

    def check(self, value: object) -> dict[str, Any]:
        if hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        if isinstance(value, str):
            with json_files.blame(self.name):
                value = json_files.parse(value.encode(errors="replace"))
        # Taken as a schema itself, the wrapper would allow anything.
        if isinstance(value, Mapping) and "schema" in value and set(value) <= self._OPENAI_WRAPPER:
            value = value["schema"]
        if value is True:
            return {}
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{self.name} must be a dict, its JSON text or a pydantic model, got {show(value)}."
            )
        check_text(self.name, value)
        try:
            return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{self.name} must hold only JSON: {error}.") from None

    def from_file(self, value: object) -> dict[str, Any]:
        return self.check(value)

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(self._parse, "FILE")

    def _parse(self, text: str) -> dict[str, Any]:
        if text.lstrip().startswith(("{", "'{")):
            return self.check(text)
        if not Path(text).exists():
            raise FileNotFoundError(f"there is no file {text}")
        return self.check(json_files.read(text))


class RegexOption(CallOption):
    """A regular expression, as text."""

    metavar = None
    is_text = True

    def check(self, value: object) -> str:
        if not isinstance(value, str):
            message = f"{self.name} must be text, got {show(value)}."
            if hasattr(value, "pattern"):
                message += " Pass its .pattern, with any flags inside, like (?i)."
            raise TypeError(message)
        check_text(self.name, value)
        return value


class ChoicesOption(CallOption):
    """Texts, of which the generated one must be one."""

    def check(self, value: object) -> list[str]:
        is_list = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        texts = list(plain(value)) if is_list else []
        if not is_list or not all(isinstance(text, str) for text in texts):
            raise TypeError(
                f'{self.name} must be a list of texts, like ["yes", "no"], got {show(value)}.'
            )
        if not texts:
            raise ValueError(f"{self.name} is empty, so no text could fit. Give at least one.")
        check_text(self.name, texts)
        return sorted(texts) if isinstance(value, set | frozenset) else texts

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(
            metavar="TEXT", action="extend", nargs="+", spellings=("--choices", "--choice")
        )


class GuidanceScaleOption(NumberOption):
    """The scale of classifier-free guidance, which multiplies float32 logits."""

    def check(self, value: object) -> float:
        scale = real(self.name, value)
        if not abs(scale) <= FLOAT32_MAX:  # which NaN fails too
            raise ValueError(
                f"{self.name} must be a finite number, got {scale}. 1 switches it off."
            )
        return scale


class PromptOption(CallOption):
    """A text or a conversation."""

    metavar = "TEXT"
    is_text = True

    def check(self, value: object) -> str | list[dict[str, Any]]:
        if isinstance(value, str):
            check_text(self.name, value)
            return value
        messages = value if isinstance(value, list | tuple) else ()
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise TypeError(f"{self.name} must be text or chat messages, got {show(value)}.")
        check_text(self.name, messages)
        return [dict(message) for message in messages]


class RepetitionOption(CallOption):
    """The sizes of the loops that end a text, as vLLM's ``repetition_detection`` has them."""

    _KEYS = ("max_pattern_size", "min_pattern_size", "min_count")

    def check(self, value: object) -> dict[str, int]:
        longest, shortest, count = self._sizes(value)
        if (shortest or count) and longest < max(shortest, 1):
            raise ValueError(
                f"{self.name} needs a max_pattern_size of at least {max(shortest, 1)}."
            )
        if not longest:
            return {}
        if count < 2:
            raise ValueError(
                f"{self.name} needs a min_count of at least 2: one pattern is no repetition."
            )
        return {
            "max_pattern_size": longest,
            "min_pattern_size": max(shortest, 1),
            "min_count": count,
        }

    def _sizes(self, value: object) -> list[int]:
        """Return the number for each of `_KEYS`, which is 0 if it is left out."""
        if all(hasattr(value, key) for key in self._KEYS):  # vLLM's own object
            value = {key: getattr(value, key) for key in self._KEYS}
        if not isinstance(value, Mapping):
            example = '{"max_pattern_size": 20, "min_count": 3}'
            raise TypeError(f"{self.name} must be a dict like {example}, got {show(value)}.")
        for key in value:
            if key not in self._KEYS:
                raise ValueError(
                    f"{self.name} takes {', '.join(self._KEYS)}, got {show(key)}."
                    f"{suggest(key, self._KEYS)}"
                )
        return [
            integer(f"{key} of {self.name}", unquote(value.get(key) or 0), 0, _core.MAX_HISTORY)
            for key in self._KEYS
        ]

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(lambda text: self.check(parse_json(text)), "JSON")


class BeamPenaltyOption(NumberOption):
    """A penalty of beam search. Of a file, only its type is checked until the search is made."""

    def check(self, value: object) -> float:
        penalty = real(self.name, value)
        if not abs(penalty) < 1e30:  # which NaN fails too
            raise ValueError(f"{self.name} must be a finite number, got {penalty}.")
        return penalty

    def from_file(self, value: object) -> float:
        return real(self.name, unquote(value))

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(float, "X")


class LengthNormOption(WordOption):
    """What a beam's score is divided by. A file's is not checked until the search is made."""

    def from_file(self, value: object) -> Any:
        return read_word(value)


class EarlyStoppingOption(CallOption):
    """When a beam search ends. A file's is not checked until the search is made."""

    def check(self, value: object) -> Any:
        rule = plain(value)
        if rule not in EARLY_STOPPING:
            raise ValueError(f"{self.name} must be True, False or 'never', got {show(rule)}.")
        return rule

    def from_file(self, value: object) -> Any:
        return read_word(value)

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(str.lower, nargs="?", const="true", choices=("true", "false", "never"))

    def from_flag(self, parsed: object) -> Any:
        return read_word(parsed)


class ForcedWordsOption(CallOption):
    """The words of a constrained beam search, as text."""

    def is_absent(self, value: object) -> bool:
        return is_empty(self.from_file(value))

    def from_file(self, value: object) -> Any:
        return value

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(metavar="TEXT", action="append", nargs="+", spellings=("--force-word",))


class ForcedIdsOption(ForcedWordsOption):
    """The words of a constrained beam search, as token ids."""

    def from_file(self, value: object) -> Any:
        return unquote(value)

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(parse_json, "JSON")


class TemplateKwargsOption(CallOption):
    """The variables of a chat template."""

    def check(self, value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            example = '{"enable_thinking": false}'
            raise TypeError(f"{self.name} must be a dict like {example}, got {show(value)}.")
        check_text(self.name, value)
        return dict(value)

    def from_file(self, value: object) -> dict[str, Any]:
        return self.check(unquote(value))

    def flag_syntax(self) -> FlagSyntax:
        return FlagSyntax(parse_json_object, "JSON")
