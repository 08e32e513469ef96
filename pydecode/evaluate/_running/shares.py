"""Cutting a window of tasks into shares, each of which one worker of a pool runs at a time."""

from collections.abc import Iterator, Mapping

from pydecode.evaluate._records.schema import StoredConfig
from pydecode.evaluate._running.tasks import Task, is_one_search

# A packed runner refills its rows within a share, so that holds up to this many batches.
_MAX_BATCHES_IN_A_SHARE = 8
_MIN_SHARES_PER_WORKER = 2  # in a window, so that none is left idle for long


def cut_into_shares(
    tasks: list[Task],
    configs: Mapping[str, StoredConfig],
    *,
    batch_size: int,
    workers: int,
    is_packed: bool,
) -> Iterator[list[Task]]:
    """Cut tasks, which are sorted by their text, into shares of whole batches."""
    if is_packed:
        samples = sum(len(task.samples) for task in tasks)
        batches = samples // (_MIN_SHARES_PER_WORKER * workers * batch_size)
        max_rows = batch_size * min(max(batches, 1), _MAX_BATCHES_IN_A_SHARE)
    else:
        # The runner pads, so like lengths go together. Characters stand in for tokens.
        tasks = sorted(tasks, key=lambda task: -len(str(task.prompt.content)))
        max_rows = batch_size

    share: list[Task] = []
    rows_in_share = 0
    for task in tasks:
        settings = configs[task.config] | task.prompt.options
        for part in _parts(task, configs[task.config], max_rows):
            rows = max(settings["num_beams"], len(part.samples))
            if share and rows_in_share + rows > max_rows:
                yield share
                share = []
                rows_in_share = 0
            share.append(part)
            rows_in_share += rows
    if share:
        yield share


def _parts(task: Task, config: StoredConfig, max_rows: int) -> Iterator[Task]:
    """Split a task that has more samples than a share holds, unless one search gives them all."""
    if is_one_search(task, config):
        yield task
        return
    for start in range(0, len(task.samples), max_rows):
        yield task._replace(samples=task.samples[start : start + max_rows])
