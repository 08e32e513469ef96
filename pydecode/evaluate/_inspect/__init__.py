"""The provider for Inspect: its calls become those of an engine, and the results its outputs."""
