"""A hash of every bit of a model's weights, wherever they lie and however they are quantised."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pydecode._inputs.digests import digest
from pydecode.hf._model.identity.names import named_modules
from pydecode.runtime import get_num_threads

_VALUES_AT_ONCE = 2**24  # copied to the host


class _Weight(NamedTuple):
    module: Module
    name: str
    tensor: Tensor


def hash_weights(model: Module) -> str:
    """Hash every bit of every weight. Tied weights are read once, and count in each place."""
    weights: list[_Weight] = []
    for _, module in named_modules(model):
        weights += _weights_of(module)
    distinct = {id(weight.tensor): weight for weight in weights}
    with ThreadPoolExecutor(get_num_threads()) as pool:
        hashes = dict(zip(distinct, pool.map(_hash_weight, distinct.values()), strict=True))
    return digest([hashes[id(weight.tensor)] for weight in weights])


def _weights_of(module: Module) -> Iterator[_Weight]:
    """Yield a module's own weights, without its children's."""
    parameters = dict(module.named_parameters(recurse=False))
    for name, parameter in parameters.items():
        yield _Weight(module, name, parameter)
    has_children = next(module.children(), None) is not None
    if has_children:
        return
    # A quantised layer may keep its weights or their scales where only its state dict shows them.
    for name, value in module.state_dict().items():
        if name in parameters or name in vars(module)["_buffers"]:
            continue
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, Tensor):
                yield _Weight(module, name, item)


def _hash_weight(weight: _Weight) -> str:
    return hash_tensor(fetch_if_offloaded(weight.module, weight.name, weight.tensor))


def accelerate_hooks(module: Module) -> list[object]:
    """Return the hooks with which accelerate moves a module's inputs and weights."""
    hook = vars(module).get("_hf_hook")
    if hook is None:
        return []
    return list(getattr(hook, "hooks", [hook]))  # it may be a sequence of hooks


def fetch_if_offloaded(module: Module, name: str, tensor: Tensor) -> Tensor:
    """Return a module's tensor with its values, which accelerate may have moved elsewhere."""
    if not tensor.is_meta:
        return tensor
    for hook in accelerate_hooks(module):
        weights_map = getattr(hook, "weights_map", None)
        if weights_map is not None:
            offloaded: Tensor = weights_map[name]
            return offloaded.to(tensor.dtype)
    return tensor


def hash_tensor(tensor: Tensor) -> str:
    """Hash a tensor's shape and the bits of its values. One with no values has only its shape."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is not None:  # a subclass that is made of other tensors, as a quantised one may be
        part_names, _ = flatten()
        parts = [getattr(tensor, name) for name in part_names]
        return digest([hash_tensor(part) for part in parts if isinstance(part, Tensor)])

    sha256 = hashlib.sha256(repr(tuple(tensor.shape)).encode())
    if not tensor.is_meta and tensor.numel():
        values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        for chunk in torch.split(values.reshape(-1), _VALUES_AT_ONCE):
            as_bytes = chunk.cpu().contiguous().view(torch.uint8)
            sha256.update(as_bytes.numpy().data)
    return sha256.hexdigest()[:16]
