"""A stand-in for transformers' ``generate()``: its own preparation, then pydecode's searches."""
