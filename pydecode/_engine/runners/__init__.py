"""The runners: each way to step a model, behind the one protocol of `pydecode._engine.runner`."""
