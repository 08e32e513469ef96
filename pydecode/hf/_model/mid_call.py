"""The error for a model that changes, between two steps, so that its pools no longer fit."""


def changed_in_mid_call(reason: str) -> RuntimeError:
    """Return the error for a change between two steps, after which the model cannot be packed."""
    return RuntimeError(
        f"the model was changed between two steps of the packed runner: now {reason}. "
        "Make that change first, or pass runner='plain'."
    )
