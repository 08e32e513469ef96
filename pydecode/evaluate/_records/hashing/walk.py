"""The walk that turns a function or an object into nested lists, whose text is then hashed.

The text is the same in every process, and changes with the user's code and the data that it reads.
It comes in two parts. `describe` gives the `source` of a fingerprint. That passes over some things,
and puts each in a backlog unless it surely has no effect. `describe_rest` then gives the `rest`.

Stored runs hold both hashes, so what is described, its nesting and its order must never change.
"""

import argparse
import collections
import contextlib
import contextvars
import functools
import hashlib
import inspect
import numbers
import re
import threading
import types
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from pydecode._inputs.arrays import Array, is_tensor
from pydecode._inputs.digests import digest
from pydecode.evaluate._records.hashing import syntax
from pydecode.evaluate._records.hashing.backlog import SCALARS, Backlog
from pydecode.evaluate._records.hashing.introspection import (
    attributes_of,
    closure_of,
    file_of,
    outer_variables,
    slots_of,
    wrapped_by,
)
from pydecode.evaluate._records.hashing.pickling import (
    hash_pickle,
    is_code_or_array,
    is_hook_handle,
)
from pydecode.evaluate._records.hashing.user_code import UserCode
from pydecode.evaluate._records.hashing.weights import hash_sample_of_weights

# Shared data is spelt out once for each path to it. These limit how often that is.
_REVISITS = 20_000
_REVISITS_PER_ITEM = 10
_ENTRY_POINTS = ("__call__", "forward", "start", "advance")  # the methods that a run itself calls
_NAMESPACES = argparse.Namespace | types.SimpleNamespace
# What their objects hold differs from one process to the next, and is no setting.
_NOISE_AND_LOGGERS = ("random", "numpy.random", "logging")


class TooManyPathsError(Exception):
    """The same data is reached by too many paths."""


class _Numbered(NamedTuple):
    """An object that is described already, and the number by which a later mention names it."""

    number: int
    value: object  # kept, so that no other object can take its id


class ValueWalk:
    """One walk, from one value through all the user's code and data that it leads to.

    With a list of `models`, the transformers models that it meets go there, and are not described.
    `with_async` reads an ``async def`` by its source, as any other function.
    """

    def __init__(
        self, user_code: UserCode, models: list[Any] | None, *, with_async: bool = False
    ) -> None:
        self._with_async = with_async
        self._user_code = user_code
        self._models = models
        self._backlog = Backlog(self.describe)
        self._called_names = set(_ENTRY_POINTS)  # of the methods that a run may reach
        self._revisits_left = _REVISITS
        # These three go by the id of an object.
        self._network_parts: dict[int, str] = {}  # their names stand for them
        self._numbered: dict[int, _Numbered] = {}  # all callables so far, and the data we are in
        self._visited: dict[int, object] = {}

    def describe(self, value: object) -> object:
        """Describe any value."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, SCALARS):
            return value
        if isinstance(value, numbers.Number | PurePath | re.Pattern):
            if isinstance(value, re.Pattern):  # its repr is cut short
                self._backlog.add(value.pattern)
            return repr(value)
        if id(value) in self._network_parts:
            return self._network_parts[id(value)]
        if id(value) in self._numbered:
            self._backlog.add(self._numbered[id(value)].number)
            return "..."
        self._count_visit(value)
        self._numbered[id(value)] = _Numbered(len(self._numbered), value)
        try:
            return self._describe_contents(value)
        finally:
            if not callable(value):  # whether equal data is one object says nothing
                del self._numbered[id(value)]

    def describe_rest(self) -> list[object]:
        """Describe all that the walk has passed over, and all that this leads to."""
        self._user_code.exclude_other_libraries()
        return self._backlog.describe_all()

    def _count_visit(self, value: object) -> None:
        """Keep the work in proportion to the data: each new item pays for a few revisits."""
        if id(value) in self._visited:
            self._revisits_left -= 1
            if self._revisits_left < 0:
                raise TooManyPathsError
        else:
            self._visited[id(value)] = value
            items = len(value) if isinstance(value, dict | list | tuple | set) else 1
            self._revisits_left += _REVISITS_PER_ITEM * items

    def _describe_contents(self, value: object) -> object:
        """Describe a value by its kind.

        What goes into the backlog is hashed later, in the `rest`. Containers have no method of
        their own, as each level of nested data would then take one more frame of Python's stack.
        """
        if is_tensor(value):
            value = _as_array(value)
        if isinstance(value, np.ndarray):
            return self._describe_array(value)
        if isinstance(value, Mapping | list | tuple):
            self._defer_what_a_container_holds_besides_items(value)
        if isinstance(value, Mapping):
            return [[self.describe(key), self.describe(item)] for key, item in list(value.items())]
        if isinstance(value, list | tuple):
            return list(map(self.describe, value))
        if isinstance(value, set | frozenset):
            in_order = sorted(value, key=_sort_key)  # describing them fills the backlog in turn
            return sorted(repr(self.describe(item)) for item in in_order)

        if isinstance(value, functools.partial):
            return self._describe_partial(value)
        if isinstance(value, types.MethodType):
            return self._describe_method(value)
        if isinstance(value, types.FunctionType) and self._user_code.has_function(value):
            return self._describe_function(value)
        if isinstance(value, type):
            return self._describe_class(value)
        if wrapped_by(value) is not None:
            return self._describe_wrapper(value)
        if isinstance(value, types.ModuleType):
            self._backlog.add(value, self._defer_members)
            return getattr(value, "__name__", "")
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            self._backlog.add(value, self._describe_library_function)
            return getattr(value, "__name__", "")
        return self._describe_object(value)

    # Data

    def _describe_array(self, array: Array) -> object:
        if array.dtype.hasobject:
            data = repr(self.describe(array.tolist())).encode()
        else:
            data = array.tobytes()
        return [array.shape, hashlib.sha256(data).hexdigest()]

    def _defer_what_a_container_holds_besides_items(self, container: object) -> None:
        cls = type(container)
        if cls not in (dict, list, tuple) and self._user_code.has_a_base_of(cls):
            self._backlog.add(container, self._describe_object)
        if isinstance(container, collections.defaultdict):
            self._backlog.add(container.default_factory)

    # Functions

    def _describe_partial(self, partial: functools.partial[object]) -> object:
        arguments = self.describe(partial.args)
        keywords = self.describe(partial.keywords)
        function = self.describe(partial.func)
        return [function, arguments, keywords] if arguments or keywords else function

    def _describe_method(self, method: types.MethodType) -> object:
        self._called_names.add(method.__name__)
        if self._user_code.has_file(file_of(method)):  # its object may be of another class
            self._backlog.add(method.__func__)
        return [method.__name__, self.describe(method.__self__)]

    def _describe_wrapper(self, wrapper: object) -> object:
        """Describe a decorator's result or a property by the function inside it."""
        if self._user_code.has_a_base_of(type(wrapper)):
            self._backlog.add(wrapper, self._describe_object)
        self._backlog.add(attributes_of(wrapper).get("registry"))  # of functools.singledispatch
        return self.describe(wrapped_by(wrapper))

    def _describe_function(self, function: types.FunctionType) -> object:
        """Describe a user's function: its text, its defaults, and the outer variables it reads."""
        names = syntax.names_in(function)
        written = syntax.may_write(function, with_async=self._with_async)
        is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
        if not is_method:
            self._called_names.update(names)
        counts_in_rest = not self._user_code.is_other_library(function.__code__.co_filename)
        if counts_in_rest:
            self._defer_indirect_reads(function)

        # A function that was typed at Python's prompt has no source.
        source = syntax.source_of(function, with_async=self._with_async)
        description = [
            source or self._describe_bytecode(function),
            self.describe(function.__defaults__),
            self.describe(function.__kwdefaults__),
        ]
        for name, value in sorted(outer_variables(function).items()):
            if name in written:
                if counts_in_rest:
                    self._backlog.add_state(name, value)
            elif isinstance(value, types.ModuleType) and self._user_code.has_file(file_of(value)):
                self._backlog.add(value, self._defer_members)
                named_members = [
                    vars(value)[member] for member in sorted(vars(value).keys() & names)
                ]
                description.append([name, self.describe(named_members)])
            else:
                description.append([name, self.describe(value)])
        return description

    def _describe_bytecode(self, function: types.FunctionType) -> str:
        codes = list(syntax.codes_in(function.__code__))
        bytecode = [code.co_code for code in codes]
        constants = [syntax.constants_of(code) for code in codes]
        return repr([bytecode, syntax.names_in(function), self.describe(constants)])

    def _defer_indirect_reads(self, function: types.FunctionType) -> None:
        """Defer what a function reaches in other ways than through its variables."""
        names_read = syntax.may_read(function, with_async=self._with_async)
        self._backlog.note_reads(names_read)
        for name, attribute in sorted(vars(function).items()):
            self._backlog.add_if_read(name, attribute)
        if not syntax.is_as_in_its_file(function):
            self._backlog.add(function, self._describe_bytecode)
        if "globals" in names_read or "eval" in names_read:  # it may call any of its neighbours
            self._backlog.add(list(filter(inspect.isfunction, function.__globals__.values())))
        for statement in syntax.imports_in(function):
            with contextlib.suppress(ImportError, ValueError):  # the function may expect that
                self._defer_import(statement, function)

    def _defer_import(
        self, statement: syntax.ImportStatement, function: types.FunctionType
    ) -> None:
        """Run an import statement of a function, if it imports the user's code, and defer that."""
        is_relative = statement.level > 0
        package = statement.module.partition(".")[0]
        if is_relative or self._user_code.has_module(find_spec(package)):
            module = __import__(
                statement.module,
                globals=function.__globals__,
                fromlist=statement.names,
                level=statement.level,
            )
            self._backlog.add(module)

    def _defer_members(self, module: types.ModuleType) -> None:
        """Defer the members of a user's module that are read by name, or all after a getattr."""
        spec = vars(module).get("__spec__")
        if not (self._user_code.has_file(file_of(module)) or self._user_code.has_module(spec)):
            return
        for name, member in sorted(vars(module).items()):
            if name.startswith("__"):
                continue
            self._backlog.add_if_read(name, member)
            if not isinstance(member, types.ModuleType):
                self._backlog.add_if_read("getattr", member)
                self._backlog.add_if_read("vars", member)

    def _describe_library_function(self, function: object) -> object:
        """Describe what a library's function was made from, or the object that it is bound to."""
        if isinstance(function, types.FunctionType):
            return self.describe(closure_of(function))
        parts = ("__self__", "func", "dispatcher")
        return self.describe([getattr(function, name, None) for name in parts])

    # Classes and their objects

    def _describe_class(self, cls: type) -> object:
        """Describe a class by its name, and by the methods and the data that the user gave it."""
        methods = self._user_code.methods_of(cls)
        state = self._state_attributes(methods)
        data = []
        for base in self._user_code.bases_of(cls):
            for name, member in vars(base).items():
                if name.startswith("__"):
                    is_decorated = wrapped_by(member) is not None
                    if is_decorated or inspect.ismethoddescriptor(member):
                        self._backlog.add(member)
                elif name in state or inspect.isroutine(member):
                    self._backlog.add_state(name, member)
                else:
                    data.append((name, member))
        return [cls.__name__, self.describe(methods), self.describe(data)]

    def _state_attributes(self, methods: list[types.FunctionType]) -> set[str]:
        """Return the attributes that a run may change, through the methods that it can reach."""
        called_names = set(self._called_names)
        state: set[str] = set()
        unreached = list(methods)
        while reached := [method for method in unreached if method.__name__ in called_names]:
            unreached = [method for method in unreached if method not in reached]
            for method in reached:
                called_names.update(syntax.names_in(method))
                state |= syntax.may_write(method, with_async=self._with_async)
        return state

    def _describe_object(self, value: object) -> object:
        """Describe an object by its class, any weights, and the attributes that are settings."""
        cls = type(value)
        attributes = attributes_of(value)
        methods = self._user_code.methods_of(cls)
        description = [self.describe(cls)]
        network = _network_of(value)
        if network is not None:
            description.append(hash_sample_of_weights(network))
            self._backlog.add(network, self._describe_network)
        elif _is_pydecodes(cls):
            if not hasattr(cls, "advance"):
                self._backlog.add(value, self._describe_library_object)
        elif not (methods or self._user_code.has_a_base_of(cls) or isinstance(value, _NAMESPACES)):
            self._backlog.add(value, self._describe_library_object)
            return description

        names = set(attributes)
        if network is not None or _is_pydecodes(cls):
            names = _without_library_internals(names, cls, methods)
        state = names & self._state_attributes(methods)
        self._defer_state(value, state)
        settings = [[name, self.describe(attributes[name])] for name in sorted(names - state)]
        return description + settings

    def _defer_state(self, value: object, state: set[str]) -> None:
        """Defer an object's other slots, and the attributes in `state`, but not a model's rows."""
        cls = type(value)
        attributes = attributes_of(value)
        rows = self._user_code.row_attributes(cls)
        for name, content in sorted(slots_of(value, self._user_code.bases_of(cls)).items()):
            if name not in attributes and name not in rows:
                self._backlog.add_state(name, content)
        for name in sorted(state - rows):
            self._backlog.add_state(name, attributes[name])

    def _describe_library_object(self, value: Any) -> object:
        """Describe what a library's object holds."""
        cls = type(value)
        is_noise = cls.__module__.startswith(_NOISE_AND_LOGGERS) or cls.__name__ == "Generator"
        if is_noise or is_hook_handle(value):
            return None
        if isinstance(value, contextvars.ContextVar):
            with contextlib.suppress(LookupError):  # it has no value
                return self.describe(value.get())
        if isinstance(value, threading.local):
            return self.describe(vars(value))
        if hasattr(cls, "get_vocab"):  # a tokenizer
            return digest(sorted(value.get_vocab().items()))
        if hasattr(cls, "to_diff_dict"):  # a config of transformers
            from pydecode.hf._model import identity  # which needs torch

            return identity.flat_settings(value.to_diff_dict())
        pickled = hash_pickle(value)
        if pickled is None:  # a handle, such as a file or a progress bar
            return self.describe(list(filter(is_code_or_array, attributes_of(value).values())))
        return [pickled.digest, self.describe(pickled.left_out)]

    # Torch modules, which are called networks here, to tell them from Python's modules

    def _describe_network(self, network: Any) -> object:
        """Describe all of a torch module: its weights, settings, adapters, hooks and patches."""
        from pydecode.hf._model import identity  # which needs torch

        self.enter_network(network)
        if self._models is not None and hasattr(network, "can_generate"):
            if all(network is not model for model in self._models):
                self._models.append(network)
            return None
        code = {
            name: self.describe_added_code(functions)
            for name, functions in identity.added_code(network).items()
        }
        adapters = identity.active_adapters(network)
        return [identity.hash_weights(network), identity.settings_of(network), adapters, code]

    def enter_network(self, network: Any) -> None:
        """Let names stand for a torch module's parts, and defer those attributes that are read."""
        from pydecode.hf._model import identity  # which needs torch

        self._network_parts |= identity.names_by_id(network)
        by_name = collections.defaultdict(list)
        for path, holder, attributes in identity.extra_attributes(network):
            for name in attributes.keys() - self._user_code.row_attributes(type(holder)):
                by_name[name].append((path, attributes[name]))
        for name, paths_and_values in sorted(by_name.items()):
            self._backlog.add_if_read(name, paths_and_values)

    def describe_added_code(self, functions: list[Any]) -> object:
        """Describe the hooks or patches of a torch module. An installed file may hold them."""
        from pydecode.hf._model import identity  # which needs torch

        users_functions = [function for function in functions if not identity.is_library(function)]
        self._user_code.add_homes(map(file_of, users_functions))
        return self.describe(functions)


def _as_array(tensor: Any) -> object:
    """Return a tensor's values in double precision, since NumPy lacks some of torch's dtypes."""
    dense = tensor.detach().cpu().to_dense()
    return (dense.cdouble() if dense.is_complex() else dense.double()).numpy()


def _sort_key(value: object) -> str:
    """Order a set's items alike in every process. A function's repr has its address in it."""
    return str(getattr(value, "__qualname__", None) or repr(value))


def _network_of(value: object) -> Any:
    """Return the torch module that an object is, or that it runs as a `pydecode.hf.Model`."""
    attributes = attributes_of(value)
    if "_architecture" in attributes:
        return attributes["_architecture"].model
    return value if hasattr(type(value), "named_parameters") else None


def _is_pydecodes(cls: type) -> bool:
    return cls.__module__.startswith("pydecode")


def _without_library_internals(
    names: set[str], cls: type, user_methods: list[types.FunctionType]
) -> set[str]:
    """Choose among the attributes of a torch module or of an object of pydecode's.

    Those count that the user's methods write, and the public ones, but not of a stock torch module.
    """
    chosen: set[str] = set()
    if user_methods or _is_pydecodes(cls):
        chosen = {name for name in names if not name.startswith("_")}
    for method in user_methods:
        chosen |= names & syntax.may_write(method)
    return chosen
