"""The package's version. The build reads it from here.

Raise it whenever a kernel changes its bits: it is how a run's record tells.
"""

__version__ = "0.2.0"
