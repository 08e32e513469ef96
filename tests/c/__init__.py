"""Tests of the C core that run without Python. `python -m tests.c` builds and runs them."""
