"""Noticing, before each step, what has been done to a model since its twin was made."""

import itertools
import operator
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from pydecode import _core
from pydecode.hf import _internals
from pydecode.hf._model import kernels

_MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_CODE = operator.attrgetter("forward", "__call__")
_FORMAT = operator.attrgetter("__class__", "layout", "dtype", "shape")


class Snapshot:
    """A model's modules, code and configs, and where each of its tensors lies.

    The kernels keep pointers to the weights, so none may run while `differs` is true.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._layers = list(model.modules())
        self._classes = list(map(type, self._layers))
        self._distinct_classes = set(self._classes)
        self._code = self._current_code()
        self._tables = _tables(self._layers)
        self._values = tuple(itertools.chain.from_iterable(map(dict.values, self._tables)))

        # This is several times quicker than isinstance on each of the thousands of values.
        kinds = {kind for kind in set(map(type, self._values)) if issubclass(kind, Tensor)}
        tensors = [value for value in self._values if type(value) in kinds]
        self._dense = list(filter(kernels.is_dense, tensors))
        self._storages = list(map(Tensor.untyped_storage, self._dense))
        self._formats = list(map(_FORMAT, self._dense))
        self._memory = self._current_memory()
        # torch does not count the changes to an inference tensor.
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = _internals.versions(self._counted)

    def _current_code(self) -> tuple[object, ...]:
        return list(map(_CODE, self._distinct_classes)), kernels.interception()

    def _current_memory(self) -> tuple[object, ...]:
        return (
            list(map(Tensor.data_ptr, self._dense)),
            list(map(Tensor.is_contiguous, self._dense)),
            list(map(torch.UntypedStorage.nbytes, self._storages)),
        )

    def differs(self) -> bool:
        """Say whether anything was added, removed, replaced or moved, which outdates a twin."""
        return (
            not _core.holds(self._tables, self._values)
            or list(map(type, self._layers)) != self._classes
            or self._current_code() != self._code
            # This comes first, as a tensor of another class or layout may have no address.
            or list(map(_FORMAT, self._dense)) != self._formats
            or self._current_memory() != self._memory
        )

    def take_edits(self) -> bool:
        """Say whether torch has counted a write to a tensor since this was last asked.

        It counts none through ``.data``, NumPy or a fused optimizer, so False proves nothing.
        """
        before, self._versions = self._versions, _internals.versions(self._counted)
        return self._versions != before


def _tables(modules: list[torch.nn.Module]) -> tuple[dict[Any, Any], ...]:
    """Return the dicts from which a forward pass of these modules takes its code and its data."""
    everywhere = torch.nn.modules.module
    tables: list[dict[Any, Any]] = [
        everywhere._global_forward_hooks,
        everywhere._global_forward_pre_hooks,
    ]
    configs = {}
    for module in modules:
        attributes = vars(module)
        tables.append(attributes)
        tables += [attributes[name] for name in _MODULE_TABLES]
        if isinstance(config := attributes.get("config"), PretrainedConfig):
            configs[id(config)] = vars(config)
    # A fused layer does the work of some functions in the model's file.
    for name in {type(module).__module__ for module in modules}:
        if name.startswith("transformers.models."):
            tables.append(vars(sys.modules[name]))
    return (*tables, *configs.values())
