"""Settings as other libraries spell them, with their defaults and their orders."""

from pydecode.dialects._translate import call_arguments, with_model_defaults

__all__ = ["call_arguments", "with_model_defaults"]
