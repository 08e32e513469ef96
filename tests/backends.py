"""Switching between instruction sets and thread counts."""

import itertools
from contextlib import contextmanager

import pydecode
from pydecode import _core

ISAS = tuple(_core.available_isas())
ALL = tuple(itertools.product(ISAS, (1, 2)))


@contextmanager
def use(isa=None, threads=None):
    isa_before, threads_before = pydecode.info()["isa"], pydecode.get_num_threads()
    _core.use_isa(isa or isa_before)
    pydecode.set_num_threads(threads or threads_before)
    try:
        yield
    finally:
        _core.use_isa(isa_before)
        pydecode.set_num_threads(threads_before)
