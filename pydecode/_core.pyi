from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import ArrayLike, NDArray

_Array: TypeAlias = NDArray[Any]
# An array of logits, or one and the numbers of the rows that are meant.
_Logits: TypeAlias = _Array | tuple[_Array, _Array]

OPENMP: bool
STREAM_VERSION: int
SIGMOID_GATE: int
EXACT_GELU: int
RELU: int
SIGMOID: int
SOFTPLUS: int
TANH: int
NORM_ROUNDED: int
NORM_PLAIN: int
NORM_ZERO_CENTRED: int
NORM_THEN_GATE: int
GATE_THEN_NORM: int
MAX_THREADS: int
MAX_SKETCH_WIDTH: int
MAX_BEAMS: int
MAX_VOCAB: int
MAX_HISTORY: int

class RowError(Exception):
    args: tuple[list[tuple[int, str, int, str | None]], int]

class Settings:
    def __init__(
        self, config: object, values: dict[str, Any], order: tuple[Any, ...], /
    ) -> None: ...

class Rows:
    def __len__(self) -> int: ...
    def extend(
        self,
        settings: list[Settings],
        prompts: Sequence[ArrayLike],
        generated: Sequence[ArrayLike],
        numbers: _Array,
        /,
    ) -> None: ...
    def accept(self, tokens: Sequence[ArrayLike], /) -> None: ...
    def rewind(self, counts: _Array, /) -> None: ...
    def set_finished(self, finished: ArrayLike, /) -> None: ...
    def configure(self, settings: list[Settings], /) -> None: ...
    def select(self, rows: _Array, streams: _Array, /) -> None: ...
    @overload
    def draw(self, logits: _Array, mask: _Array | None, advance: bool, /) -> Any: ...
    @overload
    def draw(
        self,
        logits: _Array,
        mask: _Array | None,
        advance: bool,
        top: int,
        processed: bool,
        kept: bool,
        /,
    ) -> tuple[_Array, _Array, _Array, _Array, list[_Array] | None]: ...
    def bounds_may_do(self, vocab: int, /) -> bool: ...
    def draw_sketched(
        self, shape: _Array, mask: _Array | None, advance: bool, head: tuple[Any, ...], /
    ) -> tuple[_Array | None, int, float]: ...
    def write(self, logits: _Array, mask: _Array | None, as_probs: bool, /) -> _Array: ...
    def set_trail(self, row: int, trail: bytes, /) -> None: ...
    def set_memories(self, memories: list[Any], /) -> None: ...
    def each_memory(self) -> list[Any]: ...
    def each_trail(self) -> list[bytes]: ...
    def each_config(self) -> list[Any]: ...
    def each_prompt(self) -> list[_Array]: ...
    def each_generated(self) -> list[_Array]: ...
    def each_numbers(self) -> list[tuple[int, int, int, int]]: ...
    def each_finished(self) -> list[bool]: ...

class BeamState:
    def __init__(self, prompts: Rows, /, **options: Any) -> None: ...
    def __len__(self) -> int: ...
    def step(
        self,
        logits: _Array,
        mask: _Array | None,
        stops: Callable[[_Array, _Array], Any] | None,
        memories: list[Any],
        /,
    ) -> tuple[_Array, _Array]: ...
    def path(self, node: int, /) -> bytes: ...
    def nodes(self) -> bytes: ...
    def keys(self) -> bytes: ...
    def standings(self) -> tuple[int, list[tuple[bytes, bytes]]]: ...
    def restore(
        self, nodes: bytes, keys: bytes, steps: int, standings: list[tuple[bytes, bytes]], /
    ) -> None: ...

class Linear:
    def __init__(self, weight: _Array, bias: _Array | None, transposed: bool, /) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def coarse(self, threads: int, /) -> Linear: ...

class Stack:
    def __init__(
        self,
        sublayers: tuple[tuple[object, ...], ...],
        final_norm: tuple[object, ...] | None,
        is_post_norm: bool,
        /,
    ) -> None: ...
    def run(
        self,
        x: _Array,
        positions: _Array,
        context: tuple[_Array, _Array, _Array],
        pools: tuple[tuple[_Array, ...], ...],
        wanted: _Array,
        threads: int,
        *,
        cross_context: tuple[_Array, _Array, _Array] | None = None,
        rope: tuple[_Array, _Array] | None = None,
        position_bias: _Array | None = None,
    ) -> _Array: ...

def available_isas() -> list[str]: ...
def use_isa(name: str, /) -> None: ...
def current_isa() -> str: ...
def set_threads(count: int, /) -> None: ...
def get_threads() -> int: ...
def set_team(size: int, /) -> int: ...
def keep_whole_team(keep: bool, /) -> bool: ...
def end_team() -> None: ...
def open_blas(path: bytes, /) -> str: ...
def share_threads() -> bool: ...
def product(x: _Array, linear: Linear, out: _Array, threads: int, /) -> None: ...
def activate(
    x: _Array, function: tuple[int, float, float], out: _Array, threads: int, /
) -> None: ...
def normalize(
    x: _Array,
    gate: _Array | None,
    norm: tuple[int, _Array | None, float, int, tuple[int, float, float]],
    out: _Array,
    threads: int,
    /,
) -> None: ...
def mix_experts(
    x: _Array,
    choices: _Array,
    shares: _Array,
    experts: tuple[_Array, _Array, tuple[int, float, float]],
    out: _Array,
    threads: int,
    /,
) -> None: ...
def attend(
    queries: _Array,
    new_keys_and_values: tuple[_Array, ...] | None,
    key_pool: _Array,
    value_pool: _Array,
    slots: _Array,
    starts: _Array,
    positions: _Array,
    window: int,
    scale: float,
    cap: float,
    sinks: _Array | None,
    out: _Array,
    threads: int,
    /,
) -> None: ...
def convolve(
    x: _Array,
    weight: _Array,
    bias: _Array | None,
    applies_silu: bool,
    states: _Array,
    segments: tuple[_Array, _Array, _Array],
    out: _Array,
    threads: int,
    /,
) -> None: ...
def delta_rule(
    queries: _Array,
    keys: _Array,
    values: _Array,
    rule: tuple[_Array, _Array, bool],
    states: _Array,
    segments: tuple[_Array, _Array, _Array],
    out: _Array,
    threads: int,
    /,
) -> None: ...
def selective_scan(
    queries: _Array,
    keys: _Array,
    values: _Array,
    rule: tuple[_Array, _Array, _Array, _Array, float, float],
    states: _Array,
    segments: tuple[_Array, _Array, _Array],
    out: _Array,
    threads: int,
    /,
) -> None: ...
def holds(tables: tuple[dict[Any, Any], ...], values: tuple[Any, ...], /) -> bool: ...
def checksum(arrays: tuple[_Array, ...], threads: int, /) -> int: ...
def sketch(layer: tuple[Any, ...], threads: int, /) -> _Array: ...
def hash_items(items: _Array, /) -> int: ...
def guide(logits: _Logits, negative: _Logits, scales: _Array, least: float, /) -> _Array: ...
def log_softmax(logits: _Array, temperature: float, out: _Array, /) -> _Array: ...
def check_rows(logits: _Array, temperature: float, /) -> None: ...
def logsumexp(logits: _Array, temperature: float, /) -> _Array: ...
def entropy(logits: _Array, temperature: float, /) -> _Array: ...
def token_logprobs(logits: _Logits, temperature: float, tokens: _Array, /) -> _Array: ...
def head_logprobs(
    hidden: _Array, weight: _Array, bias: _Array | None, tokens: _Array, temperature: float, /
) -> _Array: ...
def top_logprobs(logits: _Logits, temperature: float, k: int, /) -> tuple[_Array, _Array]: ...
