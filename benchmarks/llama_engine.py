"""llama.cpp as an engine: continuous batching through its C API.

The library must lie in the source tree that it was built from, which has its header and converter.
"""

import collections
import ctypes
import functools
import importlib.util
import os
import sys
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int32, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import converted, llama_cpp, works
from benchmarks.works import ROWS, Answers, Run, Work

CONVERTER = "convert_hf_to_gguf.py"
PROCESS_TYPE_DECODE = 1

# The result and the arguments of each function that is called.
_SIGNATURES = {
    "load_model": (c_void_p, [c_char_p]),
    "new_context": (c_void_p, [c_void_p, c_uint32, c_uint32, c_int32]),
    "llama_model_free": (None, [c_void_p]),
    "llama_model_get_vocab": (c_void_p, [c_void_p]),
    "llama_vocab_n_tokens": (c_int32, [c_void_p]),
    "llama_free": (None, [c_void_p]),
    "llama_batch_ext_init": (c_void_p, [c_void_p]),
    "llama_batch_ext_free": (None, [c_void_p]),
    "llama_batch_ext_clear": (None, [c_void_p]),
    "llama_batch_ext_add_token": (c_int32, [c_void_p, c_int32, c_int32]),
    "llama_batch_ext_set_pos": (c_bool, [c_void_p, c_int32, POINTER(c_int32)]),
    "llama_batch_ext_set_output_logits": (c_bool, [c_void_p, c_int32, c_bool]),
    "llama_process": (c_int32, [c_void_p, c_int, c_void_p]),
    "llama_get_logits_ith": (POINTER(c_float), [c_void_p, c_int32]),
    "llama_get_memory": (c_void_p, [c_void_p]),
    "llama_memory_seq_rm": (c_bool, [c_void_p, c_int32, c_int32, c_int32]),
}


@dataclass
class Sequence:
    """A running row: its prompt and new tokens, of which the KV cache has the first ``cached``."""

    row: int
    tokens: list[int]
    cached: int = 0


class Model:
    """A loaded GGUF file."""

    def __init__(self, path: Path) -> None:
        llama = _library()
        self.pointer = llama.load_model(os.fsencode(path))
        if not self.pointer:
            raise OSError(f"llama.cpp could not load {path}. Delete it to have it converted again.")
        weakref.finalize(self, llama.llama_model_free, self.pointer)
        self.vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.pointer))


class Context:
    """A KV cache with room for ``length`` tokens for each sequence id below ``sequences``."""

    def __init__(self, model: Model, sequences: int, length: int, threads: int) -> None:
        llama = _library()
        self.model, self.sequences = model, sequences
        self.pointer = llama.new_context(model.pointer, sequences, length, threads)
        if not self.pointer:
            raise RuntimeError(f"llama.cpp could not make a context of {sequences} x {length}.")
        weakref.finalize(self, llama.llama_free, self.pointer)
        self.batch = llama.llama_batch_ext_init(self.pointer)
        weakref.finalize(self, llama.llama_batch_ext_free, self.batch)

    def step(self, running: dict[int, Sequence]) -> list[int]:
        """Run all uncached tokens as one batch, and return each sequence's likeliest next token."""
        llama = _library()
        llama.llama_batch_ext_clear(self.batch)
        outputs = []
        for sequence_id, sequence in running.items():
            for position in range(sequence.cached, len(sequence.tokens)):
                token = sequence.tokens[position]
                index = llama.llama_batch_ext_add_token(self.batch, sequence_id, token)
                if index < 0:
                    raise RuntimeError(f"llama_batch_ext_add_token failed with status {index}.")
                llama.llama_batch_ext_set_pos(self.batch, index, c_int32(position))
            llama.llama_batch_ext_set_output_logits(self.batch, index, True)
            outputs.append(index)
        if status := llama.llama_process(self.pointer, PROCESS_TYPE_DECODE, self.batch):
            raise RuntimeError(f"llama_process failed with status {status}.")
        # np.argmax is faster than llama.cpp's greedy sampler.
        rows = (llama.llama_get_logits_ith(self.pointer, index) for index in outputs)
        return [int(np.ctypeslib.as_array(row, (self.model.vocab,)).argmax()) for row in rows]

    def drop(self, sequence_id: int) -> None:
        """Free a sequence's part of the KV cache."""
        llama = _library()
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.pointer), sequence_id, -1, -1)


def lacking() -> str | None:
    """Say what must be installed before the engine can run."""
    if not llama_cpp.locate():
        return f"needs {llama_cpp.LIBRARY_VARIABLE}"
    if not _source_tree():
        return "needs libllama in its source tree"
    if not importlib.util.find_spec("sentencepiece"):  # The converter imports it for any Llama.
        return "needs sentencepiece"
    return None


def prepare(work: Work) -> Run:
    """Return a call that generates greedily."""
    prompts, limits = works.prompts(work), works.limits(work)
    length = max(map(len, prompts)) + max(limits)
    context = Context(_model(work.model), min(work.count, ROWS), length, work.threads)
    return lambda: generate(context, prompts, limits)


def generate(context: Context, prompts: list[list[int]], limits: list[int]) -> Answers:
    """Batch continuously: a waiting prompt joins the first step for which a sequence id is free."""
    waiting = collections.deque(works.longest_first(limits))
    running: dict[int, Sequence] = {}
    answers: list[list[int]] = [[] for _ in prompts]
    while waiting or running:
        for sequence_id in range(context.sequences):
            if waiting and sequence_id not in running:
                row = waiting.popleft()
                running[sequence_id] = Sequence(row, list(prompts[row]))
        # Only sequences with consecutive ids, in rising order, share a pass through the model.
        running = dict(sorted(running.items()))
        next_tokens = context.step(running)
        for (sequence_id, sequence), token in zip(list(running.items()), next_tokens, strict=True):
            sequence.cached = len(sequence.tokens)
            sequence.tokens.append(token)
            answers[sequence.row].append(token)
            if len(answers[sequence.row]) == limits[sequence.row]:
                context.drop(sequence_id)
                del running[sequence_id]
    return answers


def weight_type(features: list[str]) -> str:
    """Choose the GGUF's type. Without bfloat16 instructions, llama.cpp is faster in float16."""
    return "bf16" if "AVX512_BF16" in features else "f16"


@functools.lru_cache(maxsize=1)
def _model(name: str) -> Model:
    weights = weight_type(llama_cpp.features())

    def convert(path: Path) -> None:
        script, folder = _source_tree() / CONVERTER, converted.model_folder(name)
        converted.run_converter(
            sys.executable, script, folder, f"--outtype={weights}", f"--outfile={path}"
        )

    return Model(converted.cached(name, f"gguf-{weights}", llama_cpp.version(), convert))


def _source_tree() -> Path | None:
    folders = Path(llama_cpp.locate()).resolve().parents
    return next((folder for folder in folders if (folder / CONVERTER).exists()), None)


@functools.cache
def _library() -> ctypes.CDLL:
    """Load llama_context.c, through which the functions of libllama are found too."""
    source, libllama = _source_tree(), Path(llama_cpp.locate()).resolve()
    library = llama_cpp.compiled(
        "llama_context.c",
        f"-I{source / 'include'}",
        f"-I{source / 'ggml/include'}",
        str(libllama),
        f"-Wl,-rpath,{libllama.parent}",
    )
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
