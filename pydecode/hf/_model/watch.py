"""Noticing any change of a model, for a KV cache that outlives a call.

torch does not count writes through ``.data``, NumPy or a fused optimizer, so the weights themselves
are read. A trial of a few tokens would take as long, and miss the embeddings and the experts that
those do not use.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage
from torch.nn import Module
from transformers import PretrainedConfig

from pydecode import _core
from pydecode.hf._model.identity.weights import hash_tensor
from pydecode.hf._model.snapshot import Snapshot
from pydecode.hf._model.towers import text_modules

# Off the CPU, memory is summed as a table with so many columns of 4 bytes. As that is a prime,
# changes at a weight's own strides do not fall together and cancel out.
_COLUMNS = 4093


class ModelWatch:
    """A model's modules, its settings and a checksum of its weights, as they were."""

    def __init__(self, model: Module) -> None:
        self._snapshot = Snapshot(model)
        values = [value for module in text_modules(model) for value in vars(module).values()]
        # A dict among a module's attributes holds its weights, or settings such as a LoRA's scale.
        self._dicts = [value for value in values if isinstance(value, dict) and value]
        # Lists of settings, and what configs hold, such as the types of the layers.
        configs = {id(value): value for value in values if isinstance(value, PretrainedConfig)}
        self._settings = [*map(vars, configs.values()), *filter(_is_list_of_scalars, values)]
        self._settings_as_text = repr(self._settings)
        values += itertools.chain.from_iterable(map(dict.values, self._dicts))
        tensors = [
            part for value in values if isinstance(value, Tensor) for part in self._parts_of(value)
        ]
        self._dict_values = tuple(itertools.chain.from_iterable(map(dict.values, self._dicts)))

        self._sparse = [tensor for tensor in tensors if tensor.layout != torch.strided]
        storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
        self._storages = list({_place_of(storage): storage for storage in storages}.values())
        self._places = list(map(_place_of, self._storages))
        memory = [_bytes_of(storage) for storage in self._storages if storage.nbytes()]
        # Tensor.numpy would forbid for good that a storage is resized.
        self._on_host = tuple(np.from_dlpack(part) for part in memory if part.is_cpu)
        self._on_devices: dict[torch.device, list[Tensor]] = {}
        for part in memory:
            if not part.is_cpu:
                self._on_devices.setdefault(part.device, []).append(part)
        self._checksums = self._current_checksums()

    def _parts_of(self, tensor: Any) -> Iterator[Tensor]:
        """Yield the tensors that hold a tensor's values. A quantised one is made of several."""
        if hasattr(tensor, "__tensor_flatten__"):
            self._dicts.append(vars(tensor))
            for name in tensor.__tensor_flatten__()[0]:
                if isinstance(getattr(tensor, name), Tensor):
                    yield from self._parts_of(getattr(tensor, name))
        elif not tensor.is_meta:
            yield tensor

    def has_changed(self) -> bool:
        """Say whether the model may now compute anything else. This reads all its weights."""
        return (
            self._snapshot.differs()
            or not _core.holds(tuple(self._dicts), self._dict_values)
            or repr(self._settings) != self._settings_as_text
            or list(map(_place_of, self._storages)) != self._places  # before the memory is read
            or self._current_checksums() != self._checksums
        )

    def _current_checksums(self) -> list[object]:
        checksums: list[object] = [hash_tensor(tensor) for tensor in self._sparse]
        if self._on_host:
            checksums.append(_core.checksum(self._on_host, torch.get_num_threads()))
        checksums.extend(map(device_checksum, self._on_devices.values()))
        return checksums


def _is_list_of_scalars(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, int | float | str) for item in value)


def _place_of(storage: UntypedStorage) -> tuple[torch.device, int, int]:
    return storage.device, storage.data_ptr(), storage.nbytes()


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def device_checksum(memory: list[Tensor]) -> bytes:
    """Return the sums of the rows and columns of tensors of bytes, with one copy to the host."""
    sums = []
    for part in memory:
        rows = len(part) // (4 * _COLUMNS)
        table = part[: 4 * _COLUMNS * rows].view(torch.int32).view(rows, _COLUMNS)
        # A wider dtype would have torch make a wider copy.
        sums += [table.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1) if rows]
        sums.append(part[4 * _COLUMNS * rows :])
    return torch.cat(sums).cpu().numpy().tobytes()
