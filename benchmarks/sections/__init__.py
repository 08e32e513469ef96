"""One module per table.

A module's docstring is the table's title and caption. Its ``rows(options)`` yields one
``report.Row`` for each case that ``options.wants``, with the case's name under ``"case"``.
"""

from benchmarks.sections import (
    beam,
    busy_core,
    conversations,
    device,
    drafts,
    dtypes,
    end_to_end,
    engines,
    evaluation,
    head,
    hidden,
    hybrids,
    inspect_task,
    log_softmax,
    methods,
    overhead,
    rollouts,
    sampling,
    stages,
    threads,
    worst_cases,
)

SECTIONS = {
    "sampling": sampling,
    "stages": stages,
    "methods": methods,
    "worst_cases": worst_cases,
    "dtypes": dtypes,
    "log_softmax": log_softmax,
    "head": head,
    "hidden": hidden,
    "beam": beam,
    "threads": threads,
    "overhead": overhead,
    "end_to_end": end_to_end,
    "evaluation": evaluation,
    "inspect": inspect_task,
    "rollouts": rollouts,
    "conversations": conversations,
    "drafts": drafts,
    "engines": engines,
    "hybrids": hybrids,
    "device": device,
    "busy_core": busy_core,
}
