"""Hashes of a user's own code and of all that it reads, by which a resumed run sees a change.

A hash has two parts. `source` is part of the stored format, so what goes into it never changes.
Whatever its walk passes over goes into `rest`, unless it surely has no effect.
"""

import argparse
import collections
import contextlib
import contextvars
import functools
import hashlib
import inspect
import io
import json
import numbers
import pickle
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from pydecode._imports import PACKAGE_FOLDER
from pydecode._inputs.arrays import is_tensor
from pydecode._inputs.digests import digest
from pydecode._rows.user_stages import Function, name_of
from pydecode.evaluate._records import syntax

_State = TypeVar("_State", bound=Hashable)

_VALUES_PER_TENSOR = 256
# `source` spells out shared data once for each path to it. These limit how often that is.
_REPEATS, _REPEATS_PER_ITEM = 20_000, 10
_INSTALLED = (PACKAGE_FOLDER, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_NAMESPACES = argparse.Namespace | types.SimpleNamespace
_SCALARS = str | bytes | int | float | range | None
_PLAIN_DATA = (_SCALARS, list, dict, set, collections.deque, np.ndarray)
# What their objects hold differs from one process to the next, and is no setting.
_NOISE_AND_LOGGERS = ("random", "numpy.random", "logging")


class Fingerprint(NamedTuple):
    """The two parts of a hash."""

    source: str
    rest: str


class _TangledError(Exception):
    """The same data is reached by too many paths."""


# For the hash of something as a run left it, the hash that it had before.
_BEFORE_A_RUN: dict[Hashable, Hashable] = {}
_IN_USE = contextvars.ContextVar[list[tuple[Callable[[], Hashable], Hashable]]]("in_use")


def of_weights(model: Any) -> str:
    """Hash a sample of values from all over each tensor."""
    hashed = hashlib.sha256()
    for parameter in model.parameters():
        if not parameter.is_meta:
            values = parameter.detach().reshape(-1)
            picked = values[:: len(values) // _VALUES_PER_TENSOR | 1]
            hashed.update(picked.cpu().float().numpy().tobytes())
    return hashed.hexdigest()[:16]


def of_code(value: Any, models: list[Any] | None = None) -> Fingerprint:
    """Hash a function or an object: its source, and the data and the user's code that it names.

    With a list of `models`, the transformers models in it go there, to be described by themselves.
    """

    def compute() -> Fingerprint:
        walk = _Walk(_home_of(value), models)
        with _within_limits(repr(name_of(value))):
            return Fingerprint(digest(walk.of(value)), digest(walk.rest()))

    return _as_before_any_run(compute)


def of_stage(function: Function) -> dict[str, str]:
    """Return what stands for a user's function in a stored `order`."""
    source, rest = of_code(function)
    return {"function": name_of(function), "source": source, "rest": rest}


def of_modules(model: Any) -> dict[str, Any]:
    """Return a torch model's settings, and under `code` a hash of each of its hooks and patches."""
    identity = _identity()
    code = {
        name: _as_before_any_run(functools.partial(_of_added_code, model, name, functions))
        for name, functions in identity.added_code(model).items()
    }

    def compute() -> str:
        return json.dumps(identity.settings_of(model) | {"code": code})

    # Such code may keep its state in the modules.
    return dict(json.loads(_as_before_any_run(compute) if code else compute()))


def _of_added_code(model: Any, name: str, functions: list[Any]) -> str:
    walk = _Walk(None, None, knows_all_libraries=True)
    walk.enter(model)
    with _within_limits(f"the {name}"):
        return digest([walk.of_added(functions), walk.rest()])


@contextlib.contextmanager
def _within_limits(name: str) -> Iterator[None]:
    try:
        yield
    except (RecursionError, _TangledError) as error:
        is_deep = isinstance(error, RecursionError)
        fault = "is nested too deeply" if is_deep else "holds the same parts in too many places"
        raise ValueError(
            f"{name} reads data that {fault} to be hashed for the run's record. Build that data "
            "in a function with @functools.cache, which counts by its code, and call that."
        ) from None


@contextlib.contextmanager
def during_a_run() -> Iterator[None]:
    """Let all that is hashed in here keep its hash, whatever state its own code leaves in it."""
    in_use: list[tuple[Callable[[], Hashable], Hashable]] = []
    token = _IN_USE.set(in_use)
    try:
        yield
    finally:
        _IN_USE.reset(token)
        for compute, before in in_use:
            with contextlib.suppress(ValueError):  # a finished run must not fail for its state
                if (after := compute()) != before:
                    _BEFORE_A_RUN[after] = before


def _as_before_any_run(compute: Callable[[], _State]) -> _State:
    now = compute()
    before = cast(_State, _BEFORE_A_RUN.get(now, now))
    _IN_USE.get([]).append((compute, before))
    return before


def _home_of(value: Any) -> str | None:
    """Return the file that defines a function or an object's class, unless that is pydecode's."""
    while (inner := getattr(value, "func", None) or _wrapped(value)) is not None:
        value = inner
    module = sys.modules.get(getattr(value, "__module__", ""))
    path = getattr(module, "__file__", None)
    return None if path is None or path.startswith(PACKAGE_FOLDER) else str(path)


class _Walk:
    """Turns a value into nested lists, whose text is the same in every process."""

    def __init__(
        self, home: str | None, models: list[Any] | None, *, knows_all_libraries: bool = False
    ) -> None:
        self._homes = {home}  # these files count as the user's even if they are installed
        self._other_libraries = _other_library_folders(tuple(sys.path))
        self._knows_all_libraries = knows_all_libraries  # `source` takes those for the user's
        self._models = models
        self._names: dict[int, str] = {}  # of the objects that are described elsewhere, by id
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visited: dict[int, Any] = {}
        self._repeats_left = _REPEATS
        self._called = {"__call__", "forward", "start", "advance"}  # names that a run may call
        self._read: set[str] = set()  # the variables and attributes that any of the code reads
        self._passed: collections.deque[tuple[Callable[[Any], Any], Any]] = collections.deque()
        self._passed_before: dict[tuple[str, int], Any] = {}
        self._if_read: list[tuple[str, Any]] = []  # these count if any of the code reads the name

    def _is_users(self, path: str | None) -> bool:
        if path is None or path in self._homes:
            return path is not None
        if self._knows_all_libraries and self._is_installed_elsewhere(path):
            return False
        return not path.startswith(_INSTALLED) and "-packages/" not in path

    def _is_installed_elsewhere(self, path: str) -> bool:
        return path not in self._homes and path.startswith(self._other_libraries)

    def _pass_over(self, value: Any, describe: Callable[[Any], Any] | None = None) -> None:
        """Leave a value to `rest`, which will `describe` it once."""
        describe = describe or self.of
        if isinstance(value, _SCALARS) or (describe.__name__, id(value)) not in self._passed_before:
            self._passed_before[describe.__name__, id(value)] = value
            self._passed.append((describe, value))

    def _pass_over_written(self, name: str, value: Any) -> None:
        """Leave to `rest` what the code may write to, unless that is a log which nothing reads."""
        if isinstance(value, _PLAIN_DATA) or is_tensor(value):
            self._if_read.append((name, value))
        else:
            self._pass_over(value)

    def rest(self) -> list[Any]:
        """Describe all that the walk has passed over, and all that this leads to."""
        self._knows_all_libraries = True
        described: list[Any] = []
        while True:
            waiting, self._if_read = self._if_read, []
            for name, value in waiting:
                if name in self._read:
                    self._pass_over(value)
                else:
                    self._if_read.append((name, value))
            if not self._passed:
                return described
            while self._passed:
                describe, value = self._passed.popleft()
                described.append(describe(value))

    def of(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _SCALARS):
            return value
        if isinstance(value, numbers.Number | PurePath | re.Pattern):
            if isinstance(value, re.Pattern):  # its repr is cut short
                self._pass_over(value.pattern)
            return repr(value)
        if id(value) in self._names:
            return self._names[id(value)]
        if id(value) in self._seen:
            self._pass_over(self._seen[id(value)][0])  # which one it is
            return "..."
        self._count_visit(value)
        self._seen[id(value)] = len(self._seen), value
        try:
            return self._inside(value)
        finally:
            if not callable(value):  # whether equal data is one object says nothing
                del self._seen[id(value)]

    def _count_visit(self, value: Any) -> None:
        if id(value) in self._visited:
            self._repeats_left -= 1
            if self._repeats_left < 0:
                raise _TangledError
        else:
            self._visited[id(value)] = value
            items = len(value) if isinstance(value, dict | list | tuple | set) else 1
            self._repeats_left += _REPEATS_PER_ITEM * items

    def _inside(self, value: Any) -> Any:
        if is_tensor(value):
            value = value.detach().cpu().to_dense()
            value = (value.cdouble() if value.is_complex() else value.double()).numpy()
        if isinstance(value, np.ndarray):
            data = (
                repr(self.of(value.tolist())).encode() if value.dtype.hasobject else value.tobytes()
            )
            return [value.shape, hashlib.sha256(data).hexdigest()]
        is_subclass = type(value) not in (dict, list, tuple)
        if (
            is_subclass
            and isinstance(value, Mapping | list | tuple)
            and any(self._own_bases(type(value)))
        ):
            self._pass_over(value, self._object)
        if isinstance(value, Mapping):
            if isinstance(value, collections.defaultdict):
                self._pass_over(value.default_factory)
            return [[self.of(key), self.of(item)] for key, item in list(value.items())]
        if isinstance(value, list | tuple):
            return list(map(self.of, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(self.of(item)) for item in sorted(value, key=_sort_key))
        if isinstance(value, functools.partial):
            given = [self.of(value.args), self.of(value.keywords)]
            return [self.of(value.func), *given] if any(given) else self.of(value.func)
        if isinstance(value, types.MethodType):
            self._called.add(value.__name__)
            if self._is_users(_file_of(value)):  # it may be bound to an object of another class
                self._pass_over(value.__func__)
            return [value.__name__, self.of(value.__self__)]
        if isinstance(value, types.FunctionType) and self._is_users(value.__code__.co_filename):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if (inner := _wrapped(value)) is not None:
            if any(self._own_bases(type(value))):
                self._pass_over(value, self._object)
            self._pass_over(_attributes(value).get("registry"))  # of functools.singledispatch
            return self.of(inner)
        if inspect.isroutine(value) or isinstance(value, np.ufunc | types.ModuleType):
            is_module = isinstance(value, types.ModuleType)
            self._pass_over(value, self._members if is_module else self._held_by_function)
            return getattr(value, "__name__", "")
        return self._object(value)

    def _own_bases(self, kind: type) -> Iterator[type]:
        for base in kind.__mro__:
            module = sys.modules.get(base.__module__)  # none, for a file that --stage ran
            has_no_file = module is None or base.__module__ == "__main__"
            if has_no_file or self._is_users(getattr(module, "__file__", None)):
                yield base

    def _methods(self, kind: type) -> list[types.FunctionType]:
        members = (_wrapped(one) or one for base in kind.__mro__ for one in vars(base).values())
        functions = (one for one in members if isinstance(one, types.FunctionType))
        return [one for one in functions if self._is_users(one.__code__.co_filename)]

    def _state_of(self, methods: list[types.FunctionType]) -> set[str]:
        """Return the attributes that may be changed by the methods that a run can reach."""
        reached = set(self._called)
        for _ in methods:
            called = [one for one in methods if one.__name__ in reached]
            reached.update(name for one in called for name in syntax.names_in(one))
        called = [one for one in methods if one.__name__ in reached]
        return {name for one in called for name in syntax.may_write(one)}

    def _rows_of(self, kind: type) -> set[str]:
        """Return the attributes in which a model keeps its rows: those that `start` replaces."""
        if not hasattr(kind, "advance"):
            return set()
        starts = (method for method in self._methods(kind) if method.__name__ == "start")
        return {name for start in starts for name in syntax.set_anew_by(start)}

    def _class(self, kind: type) -> Any:
        methods = self._methods(kind)
        state, data = self._state_of(methods), []
        for base in self._own_bases(kind):
            for name, value in vars(base).items():
                if name.startswith("__"):
                    # A method with a decorator.
                    if _wrapped(value) is not None or inspect.ismethoddescriptor(value):
                        self._pass_over(value)
                elif name in state or inspect.isroutine(value):
                    self._pass_over_written(name, value)
                else:
                    data.append((name, value))
        return [kind.__name__, self.of(methods), self.of(data)]

    def _object(self, value: Any) -> Any:
        kind, attributes = type(value), _attributes(value)
        methods, described = self._methods(kind), [self.of(kind)]
        is_ours = kind.__module__.startswith("pydecode")
        network = value if hasattr(kind, "named_parameters") else None
        if "_architecture" in attributes:  # a pydecode.hf.Model
            network = attributes["_architecture"].model
        if network is not None:
            described.append(of_weights(network))
            self._pass_over(network, self._network)
        elif is_ours and not hasattr(kind, "advance"):
            self._pass_over(value, self._held_by_object)

        names = set(attributes)
        if network is not None or is_ours:  # a library's own are private
            names = {name for name in names if (methods or is_ours) and not name.startswith("_")}
            names |= attributes.keys() & {n for one in methods for n in syntax.may_write(one)}
        elif not (methods or any(self._own_bases(kind)) or isinstance(value, _NAMESPACES)):
            self._pass_over(value, self._held_by_object)
            return described
        state, rows = names & self._state_of(methods), self._rows_of(kind)
        for name, held in sorted(_slots(value, self._own_bases(kind)).items()):
            if name not in attributes and name not in rows:
                self._pass_over_written(name, held)
        for name in sorted(state - rows):
            self._pass_over_written(name, attributes[name])
        return described + [[name, self.of(attributes[name])] for name in sorted(names - state)]

    def _function(self, function: types.FunctionType) -> Any:
        names, written = syntax.names_in(function), syntax.may_write(function)
        if "." not in function.__qualname__.rpartition("<locals>.")[2]:  # it is no method
            self._called.update(names)
        if is_users := not self._is_installed_elsewhere(function.__code__.co_filename):
            self._pass_over_what_is_not_named(function)
        text = syntax.source_of(function) or self._bytecode(function)  # as at Python's prompt
        described = [text, self.of(function.__defaults__), self.of(function.__kwdefaults__)]
        for name, value in sorted(_outer_variables(function).items()):
            if name in written:
                if is_users:
                    self._pass_over_written(name, value)
            elif isinstance(value, types.ModuleType) and self._is_users(_file_of(value)):
                self._pass_over(value, self._members)
                members = [vars(value)[member] for member in sorted(names.keys() & vars(value))]
                described.append([name, self.of(members)])
            else:
                described.append([name, self.of(value)])
        return described

    def _bytecode(self, function: types.FunctionType) -> str:
        codes = list(syntax.codes_in(function.__code__))
        constants = [[c for c in code.co_consts if not inspect.iscode(c)] for code in codes]
        names = list(syntax.names_in(function))
        return repr([[code.co_code for code in codes], names, self.of(constants)])

    def _pass_over_what_is_not_named(self, function: types.FunctionType) -> None:
        """Leave to `rest` what a function reaches in other ways than through its variables."""
        read = syntax.may_read(function)
        self._read |= read
        self._if_read += sorted(vars(function).items())
        if not syntax.is_as_in_its_file(function):
            self._pass_over(function, self._bytecode)
        if not read.isdisjoint(("globals", "eval")):
            self._pass_over(list(filter(inspect.isfunction, function.__globals__.values())))
        for module, names, level in syntax.imports_in(function):
            with contextlib.suppress(ImportError, ValueError):  # the function may expect that
                spec = None if level else find_spec(module.partition(".")[0])
                if level or (spec and self._is_users_spec(spec)):
                    self._pass_over(__import__(module, function.__globals__, {}, names, level))

    def _is_users_spec(self, spec: ModuleSpec) -> bool:
        places = [spec.origin] if spec.has_location else spec.submodule_search_locations or []
        return any(map(self._is_users, places))

    def _members(self, module: types.ModuleType) -> None:
        """Count the members of a user's module that are read by name, or all after a getattr."""
        spec = vars(module).get("__spec__")
        if self._is_users(_file_of(module)) or (spec and self._is_users_spec(spec)):
            for name, value in sorted(vars(module).items()):
                if not name.startswith("__"):
                    self._if_read.append((name, value))
                    if not isinstance(value, types.ModuleType):
                        self._if_read += [("getattr", value), ("vars", value)]

    def _held_by_function(self, function: Any) -> Any:
        """Describe what a library's function was made from, or the object that it is bound to."""
        if isinstance(function, types.FunctionType):
            return self.of(_closure(function))
        parts = ("__self__", "func", "dispatcher")
        return self.of([getattr(function, name, None) for name in parts])

    def _held_by_object(self, value: Any) -> Any:
        """Describe what a library's object holds. One that cannot be pickled is a handle."""
        kind = type(value)
        if kind.__module__.startswith(_NOISE_AND_LOGGERS) or kind.__name__ == "Generator":
            return None
        if _is_hook_handle(value):
            return None
        if isinstance(value, contextvars.ContextVar):
            with contextlib.suppress(LookupError):  # it has no value
                return self.of(value.get())
        if isinstance(value, threading.local):
            return self.of(vars(value))
        if hasattr(kind, "get_vocab"):
            return digest(sorted(value.get_vocab().items()))
        if hasattr(kind, "to_diff_dict"):
            return _identity().flat(value.to_diff_dict())
        pickler = _Pickler(value)
        try:
            pickler.dump(value)
        except Exception:  # as for a file or a progress bar, each with an error of its own
            return self.of(
                [held for held in _attributes(value).values() if _is_code_or_array(held)]
            )
        return [pickler.digest(), self.of(pickler.parts)]

    def _network(self, network: Any) -> Any:
        """Describe all of a torch module."""
        identity = _identity()
        self.enter(network)
        if self._models is not None and hasattr(network, "can_generate"):
            if all(network is not model for model in self._models):
                self._models.append(network)
            return None
        added = identity.added_code(network)
        code = {name: self.of_added(functions) for name, functions in added.items()}
        adapters = identity.active_adapters(network)
        return [identity.hash_weights(network), identity.settings_of(network), adapters, code]

    def enter(self, network: Any) -> None:
        """Name a torch module's parts, and count an attribute of any if the code reads its name."""
        self._names |= _identity().names_by_id(network)
        by_name = collections.defaultdict(list)
        for path, holder, attributes in _identity().own_attributes(network):
            for name in attributes.keys() - self._rows_of(type(holder)):
                by_name[name].append((path, attributes[name]))
        self._if_read += sorted(by_name.items())

    def of_added(self, functions: list[Any]) -> Any:
        """Describe code that was added to torch modules."""
        own = [function for function in functions if not _identity().is_library(function)]
        self._homes.update(map(_file_of, own))
        return self.of(functions)


class _Pickler(pickle.Pickler):
    """Pickles one object, and sets aside the `parts` that pickle would not spell in one way."""

    def __init__(self, value: Any) -> None:
        self._file, self._value = io.BytesIO(), value
        super().__init__(self._file, protocol=4)
        self.fast = True  # or the bytes would tell which equal values are one object
        self.parts: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        is_set_aside = _is_code_or_array(value) or isinstance(value, set | frozenset)
        if value is self._value or not (is_set_aside or _is_hook_handle(value)):
            return None
        self.parts.append(value)
        return len(self.parts)

    def digest(self) -> str:
        return hashlib.sha256(self._file.getvalue()).hexdigest()


@functools.lru_cache(maxsize=1)
def _other_library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Return the folders of ``pip install --target``, and of large libraries run from source."""
    folders = [Path(entry).absolute() for entry in search_path]
    targets = [folder for folder in folders if any(folder.glob("*.dist-info"))]
    checkouts = [folder / name for folder in folders for name in ("torch", "transformers", "peft")]
    return tuple(f"{folder}/" for folder in (*targets, *checkouts))


def _identity() -> types.ModuleType:
    return import_module("pydecode.hf._model.identity")  # which needs torch


def _is_code_or_array(value: Any) -> bool:
    return callable(value) or is_tensor(value) or isinstance(value, np.ndarray)


def _is_hook_handle(value: Any) -> bool:
    """Such a handle holds only a count of the hooks that the process has made."""
    return type(value).__name__ == "RemovableHandle"


def _sort_key(value: Any) -> str:
    """Order a set's items alike in every process."""
    return str(getattr(value, "__qualname__", None) or repr(value))


def _file_of(value: Any) -> str | None:
    """Return the file of a module, a function, a class, or an object's class."""
    while isinstance(value, functools.partial | types.MethodType):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if isinstance(value, types.FunctionType):
        return value.__code__.co_filename
    if not isinstance(value, types.ModuleType):
        value = sys.modules.get(getattr(value, "__module__", ""))
    return getattr(value, "__dict__", {}).get("__file__")


def _wrapped(value: Any) -> Any:
    """Return the function in a decorator's result, or in a property."""
    if isinstance(value, property):
        return value.fget
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    return _attributes(value).get("__wrapped__")


def _attributes(value: Any) -> dict[str, Any]:
    """Return what an object holds, without running any ``__getattr__`` of its."""
    found = {}
    for name in ("__dict__", *getattr(type(value), "__slots__", ())):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    return {**(found.pop("__dict__", None) or {}), **found}


def _slots(value: Any, bases: Iterator[type]) -> dict[str, Any]:
    """Return what an object holds in the slots of these classes, private ones too."""
    slots = {}
    for base in bases:
        for name, member in vars(base).items():
            if isinstance(member, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it has no value
                    slots[name] = member.__get__(value)
    return slots


def _closure(function: types.FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            variables[name] = cell.cell_contents
    return variables


def _outer_variables(function: types.FunctionType) -> dict[str, Any]:
    steps = syntax.instructions(function.__code__)
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    variables = {name: function.__globals__[name] for name in loaded & function.__globals__.keys()}
    return variables | _closure(function)
