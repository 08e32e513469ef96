"""The heading of a report: what it was measured on."""

import importlib.metadata
import importlib.util
import os
import platform
import re
from pathlib import Path

import numpy as np

import pydecode
from benchmarks import llama_cpp
from benchmarks.options import Options

# transformers is faster on a GPU with these.
GPU_KERNELS = ("flash-attn", "kernels", "flash-linear-attention", "causal-conv1d", "mamba-ssm")


def describe(options: Options, peer_versions: dict[str, str]) -> str:
    """List the CPU, pydecode's build, the threads and the version of each peer."""
    build = ", ".join(f"{name} {value}" for name, value in pydecode.info().items())
    lines = [
        f"CPU: {_cpu_name()}, {os.cpu_count()} logical cores",
        f"System: {platform.system()} {platform.machine()}, Python {platform.python_version()}",
        f"pydecode: {build}",
    ]
    if options.device:
        return _bullets([*lines, *_device_lines(options.device)])
    lines += [
        "Threads: 1 for every library, unless a column says otherwise",
        f"Synthetic logits (zipf, flat): {options.vocab:,} tokens. Rounds: {options.rounds}",
        f"Clock: {'CPU time of the calling thread' if options.cpu_time else 'wall time'}",
    ]
    if options.peers:
        fixes = {
            "transformers": 'pip install ".[hf]"',
            "llama.cpp": f"set {llama_cpp.LIBRARY_VARIABLE} to the path of libllama",
        }
        lines += [f"{peer}: {version}" for peer, version in peer_versions.items()]
        lines += [
            f"{peer}: not found; {fixes[peer]}" for peer in fixes if peer not in options.peers
        ]
        packages = ("ctranslate2", "openvino-genai", "lm-eval")
        lines += [f"{package}: {_version(package)}" for package in packages]
    else:
        lines.append(f"NumPy: {np.__version__}. Peers were left out")
    return _bullets(lines)


def lacking_device(name: str) -> str | None:
    """Say why torch cannot run on a device."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        return 'it needs torch and transformers: pip install ".[hf]"'
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        return "torch knows no such device. Try cuda"
    if device.type == "cpu":
        return None
    backend = getattr(torch, device.type, None)
    if not hasattr(backend, "is_available") or not backend.is_available():
        return f"torch {torch.__version__} finds no such GPU"
    if (device.index or 0) >= backend.device_count():
        return f"torch finds {backend.device_count()} such GPUs, numbered from 0"
    return None


def _device_lines(name: str) -> list[str]:
    import torch

    device = torch.device(name)
    description = name
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        description = f"{name}, {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, {runtime}"
    packages = ("torch", "transformers", *GPU_KERNELS)
    return [
        f"Device: {description}",
        f"Threads: {torch.get_num_threads()} for torch, {pydecode.get_num_threads()} for pydecode",
        *(f"{package}: {_version(package)}" for package in packages),
    ]


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return f"not found; pip install {package}"


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)$", text, re.MULTILINE))
    name = fields.pop("model name", None) or platform.processor() or platform.machine()
    # Virtual machines often give a name without a generation. Family and model pin it down.
    return ", ".join([name, *(f"{key} {value}" for key, value in fields.items())])
