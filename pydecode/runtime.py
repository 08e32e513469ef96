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
    chosen = os.environ.get("PYDECODE_OPENBLAS")
    folder = Path(__file__).parent / "_openblas"
    path = chosen or next(folder.glob("libscipy_openblas*"), folder / "libscipy_openblas.so")
    try:
        return _core.open_blas(os.fsencode(path))
    except OSError as error:
        fix = "Correct or unset PYDECODE_OPENBLAS." if chosen else "Install pydecode again."
        raise OSError(f"cannot use {path} as OpenBLAS: {error}. {fix}") from None


def _default_threads() -> int:
    cpus = usable_cpus()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(int(asked) if asked.isdecimal() and int(asked) else cpus, _core.MAX_THREADS)


def _apply_environment() -> None:
    _core.set_threads(_default_threads())
    isa = os.environ.get("PYDECODE_ISA", "").strip().lower()
    if isa and isa not in _core.available_isas():
        raise ValueError(
            f"PYDECODE_ISA is {isa!r}, but this CPU can run only "
            f"{', '.join(_core.available_isas())}. Unset it to use the fastest."
        )
    if isa:
        _core.use_isa(isa)


_apply_environment()
