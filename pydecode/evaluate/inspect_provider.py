"""Registers ``pydecode/NAME`` as a model of Inspect. docs/inspect.md describes it.

Inspect imports this through an entry point, whichever model it runs. So torch and transformers are
imported only once a model is asked for.
"""

from pydecode._imports import needs_extra

with needs_extra("inspect", "pydecode's provider for Inspect", "inspect_ai"):
    from inspect_ai.model import ModelAPI, modelapi


@modelapi(name="pydecode")
def provider() -> type[ModelAPI]:
    """Return the class of the provider."""
    from pydecode.evaluate._inspect.api import PydecodeAPI

    return PydecodeAPI
