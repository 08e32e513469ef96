"""Each way to do a `Work` on a model that is already built, on any device, with random prompts."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator

import pydecode
from benchmarks import engines, works
from benchmarks.works import ROWS, Answers, Run, Work

PAD = 0
PAGE_TOKENS = (
    256  # transformers' default, and the least that flash attention's paged KV cache takes
)


def prompts(model, work: Work) -> list[list[int]]:
    """Return the prompts that every way gets."""
    return works.random_prompts(work, model.config.vocab_size)


def ours(model, work: Work) -> Run:
    """Use `pydecode.generate`, with its defaults."""
    rows, limits = prompts(model, work), works.limits(work)

    def run() -> Answers:
        results = pydecode.generate(
            pydecode.hf.Model(model), rows, max_new_tokens=limits, batch_size=ROWS, do_sample=False
        )
        return [result.tokens for [result] in results]

    return run


def stock(model, work: Work, **options) -> Run:
    """Use transformers' `generate()` with these options, and an EOS that never comes."""
    return engines.padded_batches(
        functools.partial(model.generate, **options),
        work,
        prompts(model, work),
        eos=model.config.vocab_size,
        pad=PAD,
        device=model.device,
    )


@contextlib.contextmanager
def continuous_batching(model, work: Work) -> Iterator[Callable[[Work], Run]]:
    """Keep one of transformers' managers running, with room for `work`.

    Its KV cache and its CUDA graphs then outlast a call, as in a server. It changes the model's
    attention until it stops.
    """
    import torch
    import transformers

    pages = -(-(work.prefix + work.lengths[1] + work.new_tokens) // PAGE_TOKENS)
    rows = min(work.count, ROWS)
    batching = transformers.ContinuousBatchingConfig(
        page_size=PAGE_TOKENS,
        num_blocks=2 * rows * (pages + 1),  # so that the cache never holds a request back
        max_blocks_per_request=2 * pages,
        max_requests_per_batch=rows,
        max_batch_tokens=engines.STEP_TOKENS if model.device.type == "cpu" else None,
        allow_block_sharing=False,  # or a turn would find the last one's prompts in the cache
    )
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with (
        torch.inference_mode(),
        model.continuous_batching_context_manager(
            greedy, continuous_batching_config=batching
        ) as manager,
    ):
        yield lambda part: functools.partial(
            engines.serve, manager, prompts(model, part), works.limits(part)
        )


def time_turn(run: Run, device, label: str, clock=time.perf_counter) -> tuple[float, Answers]:
    """Return the seconds until a device has finished a run, and its answers. Tell stderr too."""
    import torch

    backend = torch.get_device_module(device)
    backend.synchronize()
    start = clock()
    answers = run()
    backend.synchronize()
    seconds = clock() - start
    print(f"{label}: {seconds:.2f} s", file=sys.stderr, flush=True)
    return seconds, answers


def runner(model) -> str:
    """Name the way in which pydecode steps a model."""
    return pydecode.hf.which_runner(model).name
