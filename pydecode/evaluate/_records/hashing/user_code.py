"""Which code is the user's own. That is hashed by its text, and a library's only by its name."""

import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from pydecode._imports import PACKAGE_FOLDER
from pydecode.evaluate._records.hashing import syntax
from pydecode.evaluate._records.hashing.introspection import wrapped_by

_INSTALLED = (PACKAGE_FOLDER, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_OFTEN_RUN_FROM_SOURCE = ("torch", "transformers", "peft")


class UserCode:
    """Tells the user's files, classes and methods from those of libraries.

    `home` is the file of what is hashed. It counts as the user's even if it is installed.
    """

    def __init__(self, home: str | None) -> None:
        self._homes = {home}
        self._other_libraries = _other_library_folders(tuple(sys.path))
        self._excludes_other_libraries = False

    def add_homes(self, paths: Iterable[str | None]) -> None:
        """Count these files as the user's, wherever they are."""
        self._homes.update(paths)

    def exclude_other_libraries(self) -> None:
        """From now on, know the libraries outside site-packages for what they are.

        The `source` of a fingerprint takes them for the user's code, and has to go on doing so.
        """
        self._excludes_other_libraries = True

    def is_other_library(self, path: str) -> bool:
        """Say whether a file belongs to a library that is installed outside site-packages."""
        return path not in self._homes and path.startswith(self._other_libraries)

    def has_file(self, path: str | None) -> bool:
        """Say whether a file is the user's."""
        if path is None:
            return False
        if path in self._homes:
            return True
        if self._excludes_other_libraries and self.is_other_library(path):
            return False
        return not path.startswith(_INSTALLED) and "-packages/" not in path

    def has_function(self, function: types.FunctionType) -> bool:
        """Say whether a function is the user's."""
        return self.has_file(function.__code__.co_filename)

    def has_module(self, spec: ModuleSpec | None) -> bool:
        """Say whether a module is the user's. A namespace package has folders and no file."""
        if spec is None:
            return False
        if spec.has_location:
            return self.has_file(spec.origin)
        return any(map(self.has_file, spec.submodule_search_locations or ()))

    def bases_of(self, cls: type) -> Iterator[type]:
        """Yield those of a class and its bases that are the user's."""
        for base in cls.__mro__:
            module = sys.modules.get(base.__module__)  # none, for a file that --stage ran
            is_in_a_script = module is None or base.__module__ == "__main__"
            if is_in_a_script or self.has_file(getattr(module, "__file__", None)):
                yield base

    def has_a_base_of(self, cls: type) -> bool:
        """Say whether a class is the user's, or derives from one that is."""
        return any(self.bases_of(cls))

    def methods_of(self, cls: type) -> list[types.FunctionType]:
        """Return the user's functions in a class and its bases, without their decorators."""
        methods = []
        for base in cls.__mro__:
            for member in vars(base).values():
                function = wrapped_by(member) or member
                if isinstance(function, types.FunctionType) and self.has_function(function):
                    methods.append(function)
        return methods

    def row_attributes(self, cls: type) -> set[str]:
        """Return the attributes in which a model keeps its rows: those that `start` replaces."""
        names: set[str] = set()
        if hasattr(cls, "advance"):
            for method in self.methods_of(cls):
                if method.__name__ == "start":
                    names |= syntax.set_anew_by(method)
        return names


def home_file(value: object) -> str | None:
    """Return the file that defines a function or an object's class, unless that is pydecode's."""
    while True:
        inner = getattr(value, "func", None) or wrapped_by(value)
        if inner is None:
            break
        value = inner
    module = sys.modules.get(getattr(value, "__module__", ""))
    path = getattr(module, "__file__", None)
    return None if path is None or path.startswith(PACKAGE_FOLDER) else str(path)


@functools.lru_cache(maxsize=1)
def _other_library_folders(search_path: tuple[str, ...]) -> tuple[str, ...]:
    """Return the folders of ``pip install --target``, and of large libraries run from source."""
    libraries = []
    for entry in search_path:
        folder = Path(entry).absolute()
        if any(folder.glob("*.dist-info")):
            libraries.append(folder)
        libraries += [folder / name for name in _OFTEN_RUN_FROM_SOURCE]
    return tuple(f"{library}/" for library in libraries)
