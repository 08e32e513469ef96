"""Making a twin's modules call the packed convolution and recurrences in place of transformers'.

The files of many families have a copy of the same few functions. A module whose `forward` calls
one gets that same `forward` with other globals, so neither its class nor its file changes.
"""

import inspect
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Conv1d, Module, functional

from pydecode.hf._model.kernels import is_torch_function, without_inline_kernels
from pydecode.hf._model.recurrent.convolution import convolve
from pydecode.hf._model.recurrent.delta_rule import DeltaInputs, delta_rule
from pydecode.hf._model.recurrent.pool import StatePool
from pydecode.hf._model.recurrent.state_space import ScanInputs, ScanSettings, scan
from pydecode.hf._model.recurrent.stock import has_hub_kernels, stock_function
from pydecode.hf._model.twin_obstacles import is_stock_code


class _StandIns:
    """transformers' functions, for one module of a twin that reads one row with no cache.

    Each method has the name and the parameters of the function that it stands in for.
    """

    def __init__(self, pool: StatePool, layer: int | None, file_globals: Mapping[str, Any]) -> None:
        self._pool = pool
        self._layer = layer
        self._file_globals = file_globals

    def causal_conv1d_forward(
        self,
        conv1d: Conv1d,
        hidden_states: Tensor,
        cache: None,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **kwargs: object,
    ) -> Tensor:
        inputs = hidden_states.squeeze(0).t()
        out = convolve(self._pool, self._layer, inputs, conv1d.weight, conv1d.bias, activation)
        return out.t().unsqueeze(0)

    def torch_chunk_gated_delta_rule(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **kwargs: object,
    ) -> tuple[Tensor, None]:
        out = delta_rule(
            self._pool,
            self._layer,
            DeltaInputs(*(values.squeeze(0) for values in (query, key, value, g, beta))),
            normalizes=use_qk_l2norm_in_kernel,
            chunked=self._file_globals["torch_chunk_gated_delta_rule"],
        )
        return out.unsqueeze(0), None

    def mamba2_scan_forward(
        self,
        module: Any,
        hidden_states: Tensor,
        B: Tensor,  # noqa: N803
        C: Tensor,  # noqa: N803
        dt: Tensor,
        cache: None,
        **kwargs: object,
    ) -> Tensor:
        token_count = hidden_states.shape[1]
        inputs = ScanInputs(
            values=hidden_states.reshape(token_count, module.num_heads, module.head_dim),
            keys=B.reshape(token_count, module.n_groups, module.ssm_state_size),
            queries=C.reshape(token_count, module.n_groups, module.ssm_state_size),
            steps=dt.squeeze(0),
        )
        settings = ScanSettings(
            module.A_log, module.dt_bias, module.D, module.time_step_limit, module.chunk_size
        )
        chunked = self._file_globals["mamba2_chunk_scan"]
        out = scan(self._pool, self._layer, inputs, settings, chunked=chunked)
        return out.reshape(1, token_count, -1)

    def mamba2_split_conv1d_scan_combined(self, *args: object, **kwargs: object) -> None:
        """Decline, as transformers' own does with no fused kernel. Only training asks for one."""


class _Operator(NamedTuple):
    """A function of transformers' that has a stand-in."""

    name: str
    # What else of its file would run, with or without a cache. A patch of these must act too.
    bypassed: tuple[str, ...]


_FUSED_MIXER = "mamba2_split_conv1d_scan_combined"
_OPERATORS = (
    _Operator("causal_conv1d_forward", ("causal_conv1d_fn", "causal_conv1d_update")),
    _Operator("torch_chunk_gated_delta_rule", ("torch_recurrent_gated_delta_rule", "l2norm")),
    _Operator(
        "mamba2_scan_forward", ("mamba2_chunk_scan", "mamba2_selective_state_update", _FUSED_MIXER)
    ),
)


def install_recurrences(twin: Module, pool: StatePool) -> bool:
    """Make a twin's modules keep their recurrent state in a pool, and say whether any does.

    What is unknown or patched stays as it is, and so lets packed sequences see each other.
    """
    names_by_class: dict[type[Module], list[str]] = {}
    has_any = False
    for module in twin.modules():
        if type(module) not in names_by_class:
            names_by_class[type(module)] = _replaceable_names(type(module))
        names = names_by_class[type(module)]
        if names and not has_hub_kernels(module):
            vars(module)["forward"] = _forward_with_stand_ins(module, names, pool)
            has_any = True
    return has_any


def _replaceable_names(module_class: type[Module]) -> list[str]:
    """Return the functions that a class's `forward` calls, and that have a stand-in."""
    if not is_stock_code(module_class.forward):
        return []
    forward = inspect.unwrap(module_class.forward)
    called = forward.__code__.co_names
    names = [
        operator.name
        for operator in _OPERATORS
        if operator.name in called and _is_known(operator, forward.__globals__)
    ]
    if "mamba2_scan_forward" in names:
        names.append(_FUSED_MIXER)
    return names


def _is_known(operator: _Operator, file_globals: Mapping[str, Any]) -> bool:
    """Say whether a file's copy of a function is unpatched, and takes what its stand-in takes."""
    function = stock_function(file_globals, operator.name)
    if function is None or not is_torch_function(functional.conv1d, "conv1d"):
        return False
    if any(stock_function(file_globals, name) is None for name in operator.bypassed):
        return False
    _, *parameters = inspect.signature(getattr(_StandIns, operator.name)).parameters
    return list(inspect.signature(function).parameters) == parameters


def _forward_with_stand_ins(
    module: Module, names: list[str], pool: StatePool
) -> Callable[..., Any]:
    # Its decorators serve offloaded weights, hub kernels and old keywords, and a twin has none.
    stock = inspect.unwrap(type(module).forward)
    stand_ins = _StandIns(pool, getattr(module, "layer_idx", None), stock.__globals__)
    new_globals = stock.__globals__ | {
        name: without_inline_kernels(getattr(stand_ins, name)) for name in names
    }
    # The interpreter caches look-ups of globals in the code, so that is a copy too.
    function = types.FunctionType(
        stock.__code__.replace(), new_globals, None, stock.__defaults__, stock.__closure__
    )
    function.__kwdefaults__ = stock.__kwdefaults__
    reference = weakref.ref(module)  # a cycle would keep the weights until the next collection

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(reference(), *args, **kwargs)

    return forward
