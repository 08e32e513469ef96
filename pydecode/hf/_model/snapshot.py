"""Noticing, before each step, what has been done to a model since its twin was made.

This looks at thousands of values in every step, so its loops are `map`s that stay in C.
"""

import itertools
import operator
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PretrainedConfig

from pydecode import _core
from pydecode.hf import _internals
from pydecode.hf._model import kernels
from pydecode.hf._model.tensors import is_dense

# The dicts that every module has, besides that of its attributes.
_MODULE_DICTS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_methods_of_class = operator.attrgetter("forward", "__call__")
_format_of_tensor = operator.attrgetter("__class__", "layout", "dtype", "shape")


class Snapshot:
    """A model's modules, code and configs, and where each of its tensors lies.

    The kernels keep pointers to the weights, so none may run while `differs` is true.
    """

    def __init__(self, model: Module) -> None:
        self._modules = list(model.modules())
        self._classes = list(map(type, self._modules))
        self._distinct_classes = set(self._classes)
        self._code = self._current_code()
        self._dicts = _dicts_read_by(self._modules)
        self._dict_values = tuple(itertools.chain.from_iterable(map(dict.values, self._dicts)))

        tensors = _tensors_among(self._dict_values)
        self._dense_tensors = list(filter(is_dense, tensors))
        self._storages = list(map(Tensor.untyped_storage, self._dense_tensors))
        self._formats = list(map(_format_of_tensor, self._dense_tensors))
        self._memory = self._current_memory()
        # torch does not count the writes to an inference tensor.
        self._counted_tensors = [tensor for tensor in tensors if not tensor.is_inference()]
        self._write_counts = _internals.write_counts(self._counted_tensors)

    def _current_code(self) -> tuple[object, ...]:
        """Return the classes' methods, and whatever intercepts the torch functions they call."""
        return list(map(_methods_of_class, self._distinct_classes)), kernels.interception()

    def _current_memory(self) -> tuple[object, ...]:
        """Return each tensor's address, whether it is contiguous, and the size of its storage."""
        return (
            list(map(Tensor.data_ptr, self._dense_tensors)),
            list(map(Tensor.is_contiguous, self._dense_tensors)),
            list(map(torch.UntypedStorage.nbytes, self._storages)),
        )

    def differs(self) -> bool:
        """Say whether anything was added, removed, replaced or moved, which outdates a twin."""
        return (
            not _core.holds(self._dicts, self._dict_values)  # the very same objects, in order
            or list(map(type, self._modules)) != self._classes
            or self._current_code() != self._code
            # Before the memory, as a tensor of another class or layout may have no address.
            or list(map(_format_of_tensor, self._dense_tensors)) != self._formats
            or self._current_memory() != self._memory
        )

    def take_edits(self) -> bool:
        """Say whether torch has counted a write to a tensor since this was last asked.

        It counts none through ``.data``, NumPy or a fused optimizer, so False proves nothing.
        """
        earlier_counts = self._write_counts
        self._write_counts = _internals.write_counts(self._counted_tensors)
        return self._write_counts != earlier_counts


def _tensors_among(values: tuple[Any, ...]) -> list[Tensor]:
    # This is several times quicker than isinstance on each of the values.
    tensor_classes = {cls for cls in set(map(type, values)) if issubclass(cls, Tensor)}
    return [value for value in values if type(value) in tensor_classes]


def _dicts_read_by(modules: list[Module]) -> tuple[dict[Any, Any], ...]:
    """Return the dicts from which a forward pass of these modules takes its code and its data."""
    dicts: list[dict[Any, Any]] = [
        torch.nn.modules.module._global_forward_hooks,
        torch.nn.modules.module._global_forward_pre_hooks,
    ]
    configs_by_id = {}  # most modules share one config
    for module in modules:
        attributes = vars(module)
        dicts.append(attributes)
        dicts += [attributes[name] for name in _MODULE_DICTS]
        config = attributes.get("config")
        if isinstance(config, PretrainedConfig):
            configs_by_id[id(config)] = vars(config)
    # A fused model does the work of some functions in the model's file, so watch its globals.
    for file in {type(module).__module__ for module in modules}:
        if file.startswith("transformers.models."):
            dicts.append(vars(sys.modules[file]))
    return (*dicts, *configs_by_id.values())
