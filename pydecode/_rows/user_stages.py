"""A user's function as a stage: what it is given, what it may return, and what it remembers."""

import copy
import inspect
import traceback
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np

from pydecode import _core
from pydecode._imports import PACKAGE_FOLDER
from pydecode._inputs.array_like import ArrayLike
from pydecode._inputs.arrays import Array, to_numpy
from pydecode._inputs.scalars import integer

Function = Callable[..., Any]
# How the note starts that tells, on an exception, which stage raised it.
_NOTE_PREFIX = "This is from "
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Memory(NamedTuple):
    """A row's ``row.state`` after one step. Forks share it, so later steps change only a copy."""

    generated: int  # how many tokens the row has generated, with that step's
    state: dict[Any, Any]
    earlier: "Memory | None"  # the memory before, to which a rewind goes back


class Row:
    """What a stage with a parameter named ``row`` knows of the row that it works on.

    Attributes
    ----------
    prompt, generated : int64 array
        The row's tokens, without padding.
    step : int
        Which position is being drawn: by default, the number of generated tokens.

    Examples
    --------
    >>> import numpy as np, pydecode
    >>> def unseen(ids, values, row):
    ...     return ~np.isin(ids, row.generated)
    >>> pydecode.probs([0.0, 0.0, 0.0], generated=[1], order=[unseen])
    array([0.5, 0. , 0.5], dtype=float32)
    """

    __module__ = "pydecode"
    __slots__ = ("_memory", "generated", "prompt", "step")

    def __init__(
        self, prompt: Array, generated: Array, step: int, memory: Memory | str | None = None
    ) -> None:
        self.prompt = prompt
        self.generated = generated
        self.step = step
        self._memory = memory  # a string says why this row can have none

    @property
    def state(self) -> dict[Any, Any]:
        """A dict that starts empty, and holds what the row's earlier steps left in it."""
        memory = self._memory
        if isinstance(memory, str):
            raise ValueError(f"row.state lasts from one token to the next, which {memory}.")
        generated_after_step = len(self.generated) + 1
        if memory is None or memory.generated < generated_after_step:  # its first use in this step
            state = {} if memory is None else _copied(memory.state)
            memory = Memory(generated_after_step, state, earlier=memory)
            self._memory = memory
        return memory.state


def _copied(state: dict[Any, Any]) -> dict[Any, Any]:
    try:
        return copy.deepcopy(state)
    except TypeError as error:
        raise TypeError(
            f"row.state is copied at each step, and that failed: {error}. Keep only data in it."
        ) from None


def name_of(function: Function) -> str:
    """Return what messages and tables call a stage."""
    if hasattr(function, "__name__"):
        return str(function.__name__)
    inner = getattr(function, "func", function)  # of a partial
    return str(getattr(inner, "__name__", type(inner).__name__))


def with_row(function: Function) -> Callable[[Array, Array, Row], ArrayLike] | None:
    """Return a function as one of ids, values and the row; or None if it does not ask for the row.

    It asks with a parameter named ``row``, in any place. That name does not ask if it has a default
    other than None, or stands for the ids or the values, as in ``lambda ids, row: ...``.
    """
    try:
        parameters = signature_of(function).parameters
    except (TypeError, ValueError):  # as of a function in C
        return None
    parameter = parameters.get("row")
    if parameter is None or parameter.kind in _VARIADIC:
        return None
    if parameter.default is not Parameter.empty and parameter.default is not None:
        return None
    position = list(parameters).index("row")
    if parameter.kind == Parameter.KEYWORD_ONLY or position > 2:
        return lambda ids, values, row: function(ids, values, row=row)
    if position == 2:
        return function
    if _count_required_positional(parameters.values()) < 3:
        return None
    if position == 1:
        return lambda ids, values, row: function(ids, row, values)
    return lambda ids, values, row: function(row, ids, values)


def signature_of(function: Function) -> inspect.Signature:
    """Return a function's signature, or that of the function to which it passes its arguments on.

    `inspect.signature` looks through every wrapper of `functools.wraps`. But one that names its
    parameters may ask for the row itself, or take none and give the wrapped function its own.
    """
    try:
        outermost = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # a wrapper in C
        return inspect.signature(function)
    parameters = outermost.parameters.values()
    takes_any = any(parameter.kind in _VARIADIC for parameter in parameters)
    passes_on = takes_any or _count_required_positional(parameters) >= 3
    if "row" in outermost.parameters or not passes_on:
        return outermost
    if inspect.isfunction(function) and hasattr(function, "__wrapped__"):
        return signature_of(function.__wrapped__)
    return inspect.signature(function)


def _count_required_positional(parameters: Iterable[Parameter]) -> int:
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return sum(
        parameter.kind in positional and parameter.default is Parameter.empty
        for parameter in parameters
    )


def for_core(function: Function) -> Function | tuple[Function]:
    """Wrap a stage so that the core gets booleans or values, one for each survivor.

    A stage that asks for the row comes in a tuple. That tells the core to pass the row's tokens,
    step and memory too, and to take the new memory back.
    """
    name = f"the stage {name_of(function)}"
    function_of_row = with_row(function)

    def stage(ids: Array, values: Array) -> Array:
        ids.flags.writeable = False  # the result is matched to them by position
        return _checked(name, ids, _called(name, function, ids, values))

    if function_of_row is None:
        return stage

    def stage_of_row(
        ids: Array,
        values: Array,
        prompt: Array,
        generated: Array,
        step: int,
        memory: Memory | str | None,
    ) -> tuple[Array, Memory | str | None]:
        ids.flags.writeable = False
        row = Row(prompt, generated, step, memory)
        result = _checked(name, ids, _called(name, function_of_row, ids, values, row))
        return result, row._memory

    return (stage_of_row,)


def _called(name: str, function: Function, *arguments: object) -> ArrayLike:
    """Call a stage. Any error gets a note that names the stage, and its line."""
    try:
        return function(*arguments)
    except Exception as error:
        error.add_note(f"{_NOTE_PREFIX}{name}{_users_line(error)}.")
        raise


def _users_line(error: Exception) -> str:
    """Return ", file, line n" for the outermost frame that is not pydecode's, if there is one."""
    for frame in traceback.extract_tb(error.__traceback__):
        if not frame.filename.startswith(PACKAGE_FOLDER):
            return f", {frame.filename}, line {frame.lineno}"
    return ""


def message_of(error: Exception) -> str:
    """Return an error's message for a place that shows no traceback, with any stage it is from."""
    for note in getattr(error, "__notes__", ()):
        if note.startswith(_NOTE_PREFIX):
            return f"{str(error).removesuffix('.')}. {note}"
    return str(error)


def _checked(name: str, ids: Array, returned: object) -> Array:
    """Return a stage's result as booleans or float64, one for each of the ids."""
    result = to_numpy(f"the result of {name}", returned)
    if result.dtype.kind not in "bf":
        got = "None" if returned is None else f"{type(returned).__name__} of {result.dtype}"
        raise TypeError(
            f"{name} must return booleans (True keeps a token) or new float values (-inf "
            f"removes one), got {got}. To keep some ids, return np.isin(ids, those)."
        )
    if result.shape != ids.shape:
        raise ValueError(
            f"{name} must return one result for each of its {len(ids)} tokens, in the same "
            f"order, got shape {result.shape}."
        )
    if np.isnan(result).any():
        raise ValueError(f"{name} returned NaN for token {ids[np.isnan(result)][0]}.")
    return result if result.dtype.kind == "b" else result.astype(np.float64, copy=False)


def refuse_state(rows: _core.Rows, where: str, fix: str = "Use a Sampler, or generate") -> None:
    """Make ``row.state`` an error in rows that last for one call only."""
    rows.set_memories([f"{where} cannot keep. {fix}"] * len(rows))


def latest(memory: Memory | None) -> Memory | None:
    """Return a memory without what only a rewind would need."""
    return None if memory is None else memory._replace(earlier=None)


def rewind(rows: _core.Rows) -> None:
    """Take each row's memory back to the tokens that the row has left."""
    memories = rows.each_memory()
    if not any(memories):
        return
    for row, tokens in enumerate(rows.each_generated()):
        memory = memories[row]
        while memory and memory.generated > len(tokens):
            memory = memory.earlier
        memories[row] = memory
    rows.set_memories(memories)


def stored(memory: Memory | None) -> list[tuple[int, dict[Any, Any]]]:
    """Return a memory as a pickle holds it: flat, and the oldest state first."""
    states = []
    while memory is not None:
        states.append((memory.generated, memory.state))
        memory = memory.earlier
    return states[::-1]


def restored(states: Iterable[tuple[object, dict[Any, Any]]]) -> Memory | None:
    """Undo `stored`."""
    memory = None
    for generated, state in states:
        count = integer("a state's step", generated, 1, _core.MAX_HISTORY)
        memory = Memory(count, dict(state), earlier=memory)
    return memory
