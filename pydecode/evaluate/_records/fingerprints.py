"""Hashes of a user's own code and of all that it reads, by which a resumed run sees a change.

`hashing/walk.py` says what goes into them.
"""

import contextlib
import contextvars
import functools
import json
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

from pydecode._inputs.digests import digest
from pydecode._rows.user_stages import Function, name_of
from pydecode.evaluate._records.hashing.user_code import UserCode, home_file
from pydecode.evaluate._records.hashing.walk import TooManyPathsError, ValueWalk
from pydecode.evaluate._records.schema import StoredFunction, StoredModel
from pydecode.evaluate._records.sweeps import function_label

_Hash = TypeVar("_Hash", bound=Hashable)


class Fingerprint(NamedTuple):
    """A hash in two parts. Release 0.1 stored only `source`, and `rest` covers what that misses."""

    source: str
    rest: str


def of_code(
    value: Any, models: list[Any] | None = None, *, with_async: bool = False
) -> Fingerprint:
    """Hash a function or an object: its source, and the data and the user's code that it names.

    With a list of `models`, the transformers models in it go there, to be described by themselves.
    """

    def compute() -> Fingerprint:
        walk = ValueWalk(UserCode(home_file(value)), models, with_async=with_async)
        with _refusing_unhashable_data(repr(name_of(value))):
            source = digest(walk.describe(value))
            return Fingerprint(source, digest(walk.describe_rest()))

    return _as_before_any_run(compute)


def of_stage(function: Function) -> StoredFunction:
    """Return what stands for a user's function in a stored `order`."""
    source, rest = of_code(function)
    return {"function": name_of(function), "source": source, "rest": rest}


def of_function(function: Function) -> StoredFunction:
    """Return what stands for a config's program or `stop_fn`."""
    source, rest = of_code(function, with_async=True)
    return {"function": function_label(function), "source": source, "rest": rest}


def of_modules(model: Any) -> StoredModel:
    """Return a torch model's settings, and under `code` a hash of each of its hooks and patches."""
    from pydecode.hf._model import identity  # which needs torch

    code = {
        name: _as_before_any_run(functools.partial(_of_added_code, model, name, functions))
        for name, functions in identity.added_code(model).items()
    }

    def settings_as_json() -> str:
        return json.dumps(identity.settings_of(model) | {"code": code})

    # A hook may keep its state in the modules, so that a run changes their settings.
    text = _as_before_any_run(settings_as_json) if code else settings_as_json()
    return dict(json.loads(text))


def _of_added_code(model: Any, name: str, functions: list[Any]) -> str:
    """Hash the hooks or patches at one place in a model."""
    user_code = UserCode(home=None)
    user_code.exclude_other_libraries()
    walk = ValueWalk(user_code, models=None)
    walk.enter_network(model)
    with _refusing_unhashable_data(f"the {name}"):
        return digest([walk.describe_added_code(functions), walk.describe_rest()])


@contextlib.contextmanager
def _refusing_unhashable_data(reader: str) -> Iterator[None]:
    try:
        yield
    except (RecursionError, TooManyPathsError) as error:
        is_deep = isinstance(error, RecursionError)
        fault = "is nested too deeply" if is_deep else "holds the same parts in too many places"
        raise ValueError(
            f"{reader} reads data that {fault} to be hashed for the run's record. Build that data "
            "in a function with @functools.cache, which counts by its code, and call that."
        ) from None


# Running a user's code may change what it holds, such as a counter or a cache. That is no edit, and
# a second call in the same process must still resume the first. So every hash that a run takes is
# taken again at its end, and from then on the later hash stands for the earlier one.


class _TakenHash(NamedTuple):
    """A hash that a run has used, and the function that takes it."""

    value: Hashable
    compute: Callable[[], Hashable]


_TAKEN_IN_THIS_RUN = contextvars.ContextVar[list[_TakenHash]]("taken_in_this_run")
_HASH_BEFORE_A_RUN: dict[Hashable, Hashable] = {}  # by the hash that the run left behind


@contextlib.contextmanager
def during_a_run() -> Iterator[None]:
    """Let all that is hashed in here keep its hash, whatever state its own code leaves in it."""
    taken: list[_TakenHash] = []
    token = _TAKEN_IN_THIS_RUN.set(taken)
    try:
        yield
    finally:
        _TAKEN_IN_THIS_RUN.reset(token)
        for before, compute in taken:
            with contextlib.suppress(ValueError):  # a finished run must not fail for its state
                after = compute()
                if after != before:
                    _HASH_BEFORE_A_RUN[after] = before


def _as_before_any_run(compute: Callable[[], _Hash]) -> _Hash:
    """Take a hash, less the changes that runs in this process have made to what is hashed."""
    now = compute()
    before = cast(_Hash, _HASH_BEFORE_A_RUN.get(now, now))
    taken = _TAKEN_IN_THIS_RUN.get(None)
    if taken is not None:
        taken.append(_TakenHash(before, compute))
    return before
