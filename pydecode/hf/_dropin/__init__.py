"""A stand-in for transformers' ``generate()``: its own preparation, then pydecode's searches.

A call goes through these modules:

entry, views
    Reach the base ``generate()`` through the model's overrides and wrappers.
routing, call
    Hand the call back to transformers, or watch while transformers prepares it.
prepared_call, batches
    Make its requests, and choose how the model runs.
chain, translation
    Turn its logits processors into settings of the core, where that is exact.
loop, sample_loop, beam_loop
    Decode, while the user's callbacks see transformers' own batch.

`bypass` is for a caller that needs only tokens. It makes requests for the scheduler instead.
"""
