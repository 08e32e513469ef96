"""What calls must have in common to share a batch."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

# For each type of device on which it is on, its dtype.
Autocast = tuple[tuple[str, torch.dtype], ...]


def current_autocast() -> Autocast:
    """Return the autocast of this thread, which torch does not pass on to any other."""
    return tuple(
        (device_type, torch.get_autocast_dtype(device_type))
        for device_type in _DEVICE_TYPES
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    )


@dataclasses.dataclass(frozen=True)
class Setup:
    """How a call is run. The arguments of `complete` are checked, and the rest is its thread's."""

    batch_size: int | None = None
    runner: str | None = None
    cache_mib: float | None = None
    draft: object = None  # as the user gave it, so that it is equal from call to call
    is_draft_asked_for: bool = True
    autocast: Autocast = dataclasses.field(default_factory=current_autocast)
    threads: int = dataclasses.field(default_factory=torch.get_num_threads, compare=False)

    def shares_cache_with(self, other: "Setup") -> bool:
        """Say whether one runner can serve both."""
        is_same_runner = (self.runner, self.cache_mib) == (other.runner, other.cache_mib)
        return is_same_runner and self.autocast == other.autocast

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Give this thread the call's autocast, and no gradients."""
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for device_type, dtype in self.autocast:
                # Its cache of cast weights would outlast an edit of them.
                stack.enter_context(torch.autocast(device_type, dtype, cache_enabled=False))
            yield
