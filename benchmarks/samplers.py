"""pydecode and its peers, each set up to draw from the same distribution.

Each is a ``Builder``: it does the work that a user would do once, and returns the step to time.
A peer refuses a setting that it is not set up for, so none can win by overlooking one.
"""

import functools
import importlib.metadata
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import pydecode
from benchmarks import llama_cpp
from benchmarks.logits import Logits, Tokens, draw_history
from benchmarks.timing import Contender
from benchmarks.workloads import Workload

Draw = Callable[[], Any]
Builder = Callable[[Logits, dict[str, float], Tokens, int], Draw]


def build_argmax(logits: Logits, _settings: dict[str, float], _history: Tokens, _seed: int) -> Draw:
    """Set up the yardstick, which reads every logit once and samples nothing."""
    return lambda: np.argmax(logits, axis=-1)


def build_pydecode(logits: Logits, settings: dict[str, float], history: Tokens, seed: int) -> Draw:
    """Set up a ``Sampler`` that is past its first step and has generated exactly ``history``."""
    sampler = pydecode.Sampler(generated=history[:, :-1], seed=seed, **settings)
    sampler.step(logits)
    if history.size:
        sampler.rewind(1)
        sampler.accept(history[:, -1])
    return lambda: sampler.step(logits)


def build_numpy(logits: Logits, settings: dict[str, float], history: Tokens, seed: int) -> Draw:
    """Set up the sampler that one would write in NumPy."""
    rng = np.random.default_rng(seed)
    return lambda: np.array(
        [
            _numpy_token(row, seen, rng, **settings)
            for row, seen in zip(logits, history, strict=True)
        ]
    )


def _numpy_token(
    row: Logits,
    seen: Tokens,
    rng: np.random.Generator,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    presence_penalty: float = 0.0,
) -> int:
    """Draw from one row. A row's temporaries stay in cache, where a whole batch's would not."""
    if seen.size:
        tokens, counts = np.unique(seen, return_counts=True)
        row = row.copy()
        row[tokens] *= np.where(row[tokens] < 0, repetition_penalty, 1 / repetition_penalty)
        row[tokens] -= counts * frequency_penalty + presence_penalty
    if temperature == 0:
        return row.argmax()
    ids = None
    if top_k or min_p:
        floor = np.partition(row, -top_k)[-top_k] if top_k else -np.inf
        if min_p and top_p == 1:
            floor = max(floor, row.max() + temperature * np.log(min_p))
        ids = np.flatnonzero(row >= floor)
        row = row[ids]
    weights = np.exp((row - row.max()) / temperature)
    if top_p < 1:
        ranked = np.sort(weights)[::-1]
        mass = ranked.cumsum(dtype=np.float64)
        weights *= weights >= max(ranked[mass.searchsorted(top_p * mass[-1])], min_p)
    mass = weights.cumsum(dtype=np.float64)
    place = mass.searchsorted(rng.random() * mass[-1], side="right")
    return place if ids is None else ids[place]


def build_transformers(
    logits: Logits, settings: dict[str, float], history: Tokens, seed: int
) -> Draw:
    """Set up the processors and the draw of transformers' ``generate()``."""
    import transformers

    settings = dict(settings)
    processors = []
    if penalty := settings.pop("repetition_penalty", None):
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(penalty))
    penalties = settings.pop("frequency_penalty", 0), settings.pop("presence_penalty", 0)
    if any(penalties):
        processors.append(functools.partial(_torch_count_penalties, *penalties))
    greedy = settings.get("temperature") == 0
    for name, warper in (
        ("temperature", transformers.TemperatureLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
    ):
        if value := settings.pop(name, None):
            processors.append(warper(value))
    _refuse_leftovers("transformers", settings)
    return torch_draw(processors, logits, history, seed, greedy=greedy)


def torch_draw(
    processors: list[Any], logits: Logits, history: Tokens, seed: int, *, greedy: bool
) -> Draw:
    """Return a step that runs transformers' processors, and draws as ``generate()`` does."""
    import torch

    tensor, ids = torch.from_numpy(logits), torch.from_numpy(history)
    generator = torch.Generator().manual_seed(seed)

    def draw() -> torch.Tensor:
        scores = tensor
        for processor in processors:
            scores = processor(ids, scores)
        if greedy:
            return scores.argmax(dim=-1)
        return torch.multinomial(scores.softmax(dim=-1), 1, generator=generator).squeeze(1)

    return draw


def _torch_count_penalties(frequency: float, presence: float, ids: Any, scores: Any) -> Any:
    """Stand in for the frequency and presence penalties, which transformers lacks."""
    scores = scores.scatter(1, ids, scores.gather(1, ids) - presence)
    return scores.scatter_add_(1, ids, scores.new_full(ids.shape, -frequency))


def build_llama_cpp(logits: Logits, settings: dict[str, float], history: Tokens, seed: int) -> Draw:
    """Set up one llama.cpp chain per row, with only the stages that are switched on."""
    settings = dict(settings)
    stages: list[llama_cpp.Stage] = []
    if history.size:
        repetition = settings.pop("repetition_penalty", 1)
        counted = settings.pop("frequency_penalty", 0), settings.pop("presence_penalty", 0)
        stages.append(("penalties", history.shape[1], repetition, *counted))
    # Top-k keeps the same tokens at any temperature, and is cheaper before it.
    if top_k := settings.pop("top_k", None):
        stages.append(("top_k", top_k))
    temperature = settings.pop("temperature", 1)
    if temperature not in (0, 1):
        stages.append(("temp", temperature))
    stages += [(name, settings.pop(name), 0) for name in ("top_p", "min_p") if name in settings]
    _refuse_leftovers("llama.cpp", settings)
    chains = []
    for row, seen in enumerate(history):
        last = ("dist", seed * len(history) + row) if temperature else ("greedy",)
        chains.append(llama_cpp.Chain([*stages, last]))
        chains[-1].accept(seen.tolist())
    return llama_cpp.bind(chains, logits)


def _refuse_leftovers(peer: str, settings: dict[str, float]) -> None:
    if settings:
        raise TypeError(f"{peer} is not set up for {', '.join(settings)}: extend its builder.")


PEERS: dict[str, Builder] = {
    "NumPy": build_numpy,
    "transformers": build_transformers,
    "llama.cpp": build_llama_cpp,
}


def installed_peers() -> dict[str, str]:
    """Return the version of each of ``PEERS`` that can run here."""
    versions = {"NumPy": np.__version__}
    if importlib.util.find_spec("torch") and importlib.util.find_spec("transformers"):
        version = importlib.metadata.version
        versions["transformers"] = f"{version('transformers')} on torch {version('torch')}"
    if llama_cpp.locate():
        versions["llama.cpp"] = llama_cpp.version()
    return versions


def contenders(
    builders: dict[str, Builder], logits: Logits, workload: Workload, batch: int
) -> dict[str, Contender]:
    """Give each builder the same job: one step on every row of ``logits``, ``batch`` rows a call.

    Every pass starts from new samplers with new seeds: the noise varies, the history does not.
    """
    history = draw_history(logits, workload.history)
    batches = [slice(start, start + batch) for start in range(0, len(logits), batch)]

    def contender(build: Builder) -> Contender:
        seeds = itertools.count()
        draws: list[Draw] = []

        def prepare() -> None:
            draws[:] = [
                build(logits[rows], workload.settings, history[rows], next(seeds))
                for rows in batches
            ]

        return Contender(lambda: [draw() for draw in draws], len(batches), prepare)

    return {name: contender(build) for name, build in builders.items()}
