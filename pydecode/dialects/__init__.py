"""Settings as other libraries spell them, with their defaults and their orders."""

from pydecode.dialects._call import call_arguments
from pydecode.dialects._translate import with_model_defaults

__all__ = ["call_arguments", "with_model_defaults"]
