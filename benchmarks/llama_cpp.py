"""llama.cpp's sampler chain through its C API, on given logits and without a model.

The signatures are those of ``llama.h`` at commit f5e6915, which llama-cpp-python 0.3.38 holds.
"""

import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterable
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.logits import Logits, Tokens

LIBRARY_VARIABLE = "PYDECODE_LIBLLAMA"
CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])

# A stage is the NAME of a llama_sampler_init_NAME function, followed by its arguments. Those
# of "dry" are the context's size, multiplier, base, allowed length, window (-1 for the whole
# context) and a list of breakers. Those of "penalties" leave out the size of the vocabulary.
Stage = tuple[str, *tuple[Any, ...]]
_STAGE_ARGUMENTS = {
    "greedy": [],
    "dist": [c_uint32],
    "temp": [c_float],
    "top_k": [c_int32],
    "top_p": [c_float, c_size_t],
    "min_p": [c_float, c_size_t],
    "penalties": [c_int32, c_int32, c_float, c_float, c_float],
    "typical": [c_float, c_size_t],
    "temp_ext": [c_float, c_float, c_float],
    "top_n_sigma": [c_float],
    "xtc": [c_float, c_float, c_size_t, c_uint32],
    "mirostat": [c_int32, c_uint32, c_float, c_float, c_int32],
    "mirostat_v2": [c_uint32, c_float, c_float],
    "adaptive_p": [c_float, c_float, c_uint32],
}
# The C function for DRY needs a model's vocabulary. This C++ one takes breakers as token ids.
_DRY_WITHOUT_MODEL = "_Z30llama_sampler_init_dry_testingffiiRKSt6vectorIS_IiSaIiEESaIS1_EE"


class _ChainParams(ctypes.Structure):
    _fields_ = (("no_perf", c_bool),)


class _CandidateArray(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def locate() -> str | None:
    """Return the library that the environment names, or else None."""
    return os.environ.get(LIBRARY_VARIABLE) or None


def version() -> str:
    """Name the library's release and commit, and the CPU features that it was built for."""
    release, commit = _llama().llama_version().decode(), _llama().ggml_commit().decode()
    return f"{release} (commit {commit}, built with {' '.join(features()) or 'no CPU features'})"


def features() -> list[str]:
    """Return what the build uses, such as AVX2 and OPENMP."""
    return re.findall(r"(\w+) = 1", _llama().llama_print_system_info().decode())


class Chain:
    """One sequence's sampler chain."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        llama = _llama()
        self.pointer = llama.llama_sampler_chain_init(_ChainParams(no_perf=True))
        weakref.finalize(self, llama.llama_sampler_free, self.pointer)
        for name, *arguments in stages:
            llama.llama_sampler_chain_add(self.pointer, _create(name, arguments))

    def accept(self, tokens: Iterable[int]) -> None:
        """Add tokens to the chain's history."""
        accept = _llama().llama_sampler_accept
        for token in tokens:
            accept(self.pointer, token)

    def apply(self, row: Logits) -> NDArray[np.void]:
        """Return the ``CANDIDATE`` records that the chain leaves of a row, and accept nothing."""
        return self._apply(row)[0]

    def draw(self, row: Logits) -> tuple[NDArray[np.void], int]:
        """Return those records and the token that the chain selects, and accept that token."""
        left, selected = self._apply(row)
        if selected < 0:
            raise ValueError("the chain selected no token: end it with 'dist' or 'greedy'.")
        token = int(left["id"][selected])
        self.accept([token])
        return left, token

    def _apply(self, row: Logits) -> tuple[NDArray[np.void], int]:
        _check(row, ndim=1)
        scratch = _scratch(len(row)).ctypes.data
        apply = _llama().llama_sampler_apply
        left = _row_loop().apply_row(apply, self.pointer, row.ctypes.data, len(row), scratch)
        records = ctypes.string_at(left.data, left.size * CANDIDATE.itemsize)
        return np.frombuffer(records, CANDIDATE), left.selected


def _create(name: str, arguments: list[Any]) -> int:
    if name == "dry":
        return _create_dry(*arguments)
    if name == "penalties":
        arguments = [0, *arguments]  # Only sampling inside a model's graph reads the size.
    create = getattr(_llama(), f"llama_sampler_init_{name}")
    create.argtypes, create.restype = _STAGE_ARGUMENTS[name], c_void_p
    return int(create(*arguments))


def _create_dry(
    context: int,
    multiplier: float,
    base: float,
    allowed_length: int,
    window: int,
    breakers: list[list[int]],
) -> int:
    if not (multiplier and window):  # llama.cpp would crash
        raise ValueError("a DRY stage needs a multiplier and a window. Leave it out instead.")
    if window == -1:
        window = context
    create = getattr(_llama(), _DRY_WITHOUT_MODEL)
    create.argtypes, create.restype = [c_float, c_float, c_int32, c_int32, c_void_p], c_void_p
    arrays = [np.array(breaker, np.int32) for breaker in breakers]
    vectors = np.array([_vector(array) for array in arrays], np.uintp)
    return int(create(multiplier, base, allowed_length, window, (c_void_p * 3)(*_vector(vectors))))


def _vector(items: NDArray[Any]) -> tuple[int, int, int]:
    """Lay an array out as a std::vector: its start, its end, and the end of its capacity."""
    start = items.ctypes.data
    return start, start + items.nbytes, start + items.nbytes


def bind(chains: list[Chain], logits: Logits) -> Callable[[], Tokens]:
    """Return a function that draws and accepts a token for every row, in one call into C."""
    _check(logits, ndim=2)
    rows, vocab = logits.shape
    if len(chains) != rows:
        raise ValueError(f"each row needs a chain, got {len(chains)} for {rows} rows.")
    tokens = np.empty(rows, np.int64)
    sample_rows = functools.partial(
        _row_loop().sample_rows,
        _llama().llama_sampler_apply,
        _llama().llama_sampler_accept,
        (c_void_p * rows)(*(chain.pointer for chain in chains)),
        logits.ctypes.data_as(c_void_p),
        rows,
        vocab,
        _scratch(vocab).ctypes.data,
        tokens.ctypes.data,
    )

    def draw(_keep_alive: object = chains) -> Tokens:
        if not sample_rows():
            raise ValueError("a chain selected no token: end it with 'dist' or 'greedy'.")
        return tokens.copy()

    return draw


def _check(logits: Logits, ndim: int) -> None:
    if logits.dtype != np.float32 or logits.ndim != ndim or not logits.flags.c_contiguous:
        raise ValueError(f"logits must be a contiguous {ndim}-D float32 array.")


@functools.cache
def _scratch(vocab: int) -> NDArray[np.void]:
    """Share one candidate array between all chains, so that it stays in the CPU's cache."""
    return np.zeros(vocab, CANDIDATE)


@functools.cache
def _llama() -> ctypes.CDLL:
    path = locate()
    if path is None:
        raise OSError(f"llama.cpp was not found: set {LIBRARY_VARIABLE} to the path of libllama.")
    try:
        llama = ctypes.CDLL(path)
    except OSError as error:
        raise OSError(f"{error}. Set {LIBRARY_VARIABLE} to the path of libllama.") from error
    if not hasattr(llama, _DRY_WITHOUT_MODEL):  # Older builds' penalties take other arguments too.
        raise OSError(
            f"{path} has another sampler API. Build llama.cpp as docs/benchmarks.md says, "
            f"or unset {LIBRARY_VARIABLE}."
        )
    llama.ggml_commit.restype = c_char_p
    llama.llama_version.restype = c_char_p
    llama.llama_print_system_info.restype = c_char_p
    llama.llama_sampler_chain_init.argtypes = [_ChainParams]
    llama.llama_sampler_chain_init.restype = c_void_p
    llama.llama_sampler_chain_add.argtypes = [c_void_p, c_void_p]
    llama.llama_sampler_accept.argtypes = [c_void_p, c_int32]
    llama.llama_sampler_free.argtypes = [c_void_p]
    return llama


def compiled(file_name: str, *flags: str) -> ctypes.CDLL:
    """Compile and load a C file of this folder, at the optimisation level of llama.cpp's builds."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    source = Path(__file__).with_name(file_name)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, f"{source.stem}.so")
        command = [*compiler, "-O3", "-shared", "-fPIC", source, *flags, "-o", built]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(built))


@functools.cache
def _row_loop() -> ctypes.CDLL:
    loop = compiled("llama_rows.c")
    loop.apply_row.argtypes = [c_void_p, c_void_p, c_void_p, c_int32, c_void_p]
    loop.apply_row.restype = _CandidateArray
    loop.sample_rows.argtypes = [*[c_void_p] * 4, c_size_t, c_int32, c_void_p, c_void_p]
    loop.sample_rows.restype = c_bool
    return loop
