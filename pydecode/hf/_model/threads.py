"""torch's default number of threads, which a model's steps and the draws between them use."""

import os

import torch

from pydecode._inputs.resources import cpu_quota


def fit_torch_to_quota() -> None:
    """Lower torch's threads to a container's CPU quota. torch itself counts the host's cores."""
    is_set_by_user = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")
    quota = cpu_quota()
    if not is_set_by_user and quota is not None and quota < torch.get_num_threads():
        torch.set_num_threads(quota)
