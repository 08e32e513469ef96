"""A stand-in for transformers' ``generate()``: its own preparation, then pydecode's loops.

Calls go down this list.

- `entry`: `generate`, `patch` and `unpatch`.
- `extras`: the arguments that transformers lacks, taken out of the call.
- `views`: reach the base ``generate()`` through wrappers and overrides.
- `routing`: hand the call back, or let transformers prepare it and stop before its loop.
- `sample_loop`, `beam_loop`: the loops, over a `job`.
- `chain`, `equals`, `core_step`: which logits processors run in the core, and as what.
- `batch`, `coverage`, `stopping`, `record`, `prompts`: the model's rows, and what is kept of them.
"""
