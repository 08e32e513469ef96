"""The process-wide switches: instruction set, threads and OpenBLAS."""

import functools
import os
from pathlib import Path
from typing import Any

from pydecode import _core
from pydecode._inputs.resources import usable_cpus
from pydecode._inputs.scalars import integer
from pydecode._version import __version__


def set_num_threads(n: int) -> None:
    """Set how many threads may share the rows of a batch. Results do not depend on it.

    The default is ``OMP_NUM_THREADS``, or else the number of CPUs that the process may use, by
    its affinity and its container's quota. torch's own setting is separate. A forked child, or a
    build without OpenMP, uses one thread.

    Examples
    --------
    >>> import pydecode
    >>> before = pydecode.get_num_threads()
    >>> pydecode.set_num_threads(1)
    >>> pydecode.get_num_threads()
    1
    >>> pydecode.set_num_threads(before)
    """
    _core.set_threads(integer("the number of threads", n, 1, _core.MAX_THREADS))


def get_num_threads() -> int:
    """Return how many threads a large batch will use.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.get_num_threads() >= 1
    True
    """
    return _core.get_threads()


def info() -> dict[str, Any]:
    """Describe this installation.

    Returns
    -------
    dict
        ``version``, ``isa`` (the instruction set in use), ``available_isas``, ``openblas`` (its
        build), ``openmp``, ``threads`` and ``stream_version``.

    Examples
    --------
    >>> import pydecode
    >>> pydecode.info()["stream_version"]
    1
    """
    return {
        "version": __version__,
        "isa": _core.current_isa(),
        "available_isas": _core.available_isas(),
        "openblas": open_blas(),
        "openmp": _core.OPENMP,
        "threads": get_num_threads(),
        "stream_version": _core.STREAM_VERSION,
    }


@functools.cache
def open_blas() -> str:
    """Load OpenBLAS and return its build. Loading starts threads, so it waits until needed."""
    override = os.environ.get("PYDECODE_OPENBLAS")
    path = override or _bundled_openblas()
    try:
        return _core.open_blas(os.fsencode(path))
    except OSError as error:
        fix = "Correct or unset PYDECODE_OPENBLAS." if override else "Install pydecode again."
        raise OSError(f"cannot use {path} as OpenBLAS: {error}. {fix}") from None


def _bundled_openblas() -> Path:
    """Return the library that the build copied into the package, or where it should be."""
    folder = Path(__file__).parent / "_openblas"
    return next(folder.glob("libscipy_openblas*"), folder / "libscipy_openblas.so")


def _default_threads() -> int:
    # OMP_NUM_THREADS may list a count for each level of nesting. The first is ours.
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    is_count = requested.isdecimal() and int(requested) > 0
    threads = int(requested) if is_count else usable_cpus()
    return min(threads, _core.MAX_THREADS)


def _apply_environment() -> None:
    """Set the threads and the instruction set that the environment asks for."""
    _core.set_threads(_default_threads())
    isa = os.environ.get("PYDECODE_ISA", "").strip().lower()
    if not isa:
        return
    if isa not in _core.available_isas():
        raise ValueError(
            f"PYDECODE_ISA is {isa!r}, but this CPU can run only "
            f"{', '.join(_core.available_isas())}. Unset it to use the fastest."
        )
    _core.use_isa(isa)


_apply_environment()
