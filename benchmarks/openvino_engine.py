"""OpenVINO GenAI as an engine, through its `ContinuousBatchingPipeline`."""

import collections
import functools
import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import converted, works
from benchmarks.works import ROWS, Answers, Run, Work

EXPORTER_VARIABLE = "PYDECODE_OPTIMUM_CLI"
STEP_TOKENS = 2048  # A long prompt is a little faster than in the default steps of 256.
KV_CACHE_GB = 1


def lacking() -> str | None:
    """Say what must be installed before the engine can run."""
    if not importlib.util.find_spec("openvino_genai"):
        return "needs openvino-genai"
    if not _exporter():
        return f"needs {EXPORTER_VARIABLE}"
    return None


def prepare(work: Work) -> Run:
    """Return a call that generates greedily, and adds a request whenever one ends."""
    import openvino
    import openvino_genai

    pipeline = _pipeline(work.model, work.threads)
    prompts, limits = works.prompts(work), works.limits(work)

    def submit(row: int) -> Any:
        greedy = openvino_genai.GenerationConfig(max_new_tokens=limits[row], ignore_eos=True)
        return pipeline.add_request(
            row, openvino.Tensor(np.array([prompts[row]], np.int64)), greedy
        )

    def is_running(handle: Any) -> bool:
        return handle.get_status() == openvino_genai.GenerationStatus.RUNNING

    def run() -> Answers:
        # Its own limit on rows, `max_num_seqs`, is ignored when steps mix prefill and decoding.
        waiting = collections.deque(works.longest_first(limits))
        handles = {}
        while waiting or pipeline.has_non_finished_requests():
            while waiting and sum(map(is_running, handles.values())) < ROWS:
                row = waiting.popleft()
                handles[row] = submit(row)
            pipeline.step()
        return [handles[row].read_all()[0].generated_ids for row in range(work.count)]

    return run


def properties(capabilities: Collection[str], threads: int) -> dict[str, str | int]:
    """Choose the CPU plugin's settings. By default it would quantise the KV cache to 8 bits."""
    has_bfloat16 = "BF16" in capabilities
    return {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if has_bfloat16 else "f32",
        "KV_CACHE_PRECISION": "bf16" if has_bfloat16 else "f16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }


@functools.lru_cache(maxsize=1)
def _pipeline(model: str, threads: int) -> Any:
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = STEP_TOKENS
    scheduler.cache_size = KV_CACHE_GB
    scheduler.enable_prefix_caching = False  # A later turn would find its prompts in the cache.
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return openvino_genai.ContinuousBatchingPipeline(
        _exported(model), scheduler, "CPU", properties(capabilities, threads)
    )


def _exported(model: str) -> Path:
    def export(path: Path) -> None:
        converted.run_converter(
            _exporter(),
            "export",
            "openvino",
            f"--model={converted.model_folder(model)}",
            "--task=text-generation-with-past",
            "--weight-format=fp16",
            path,
        )

    return converted.cached(model, "openvino", importlib.metadata.version("openvino-genai"), export)


def _exporter() -> str | None:
    return shutil.which(os.environ.get(EXPORTER_VARIABLE) or "optimum-cli")
