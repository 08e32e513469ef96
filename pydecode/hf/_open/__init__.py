"""A model that stays open, for calls from many threads. docs/engine.md says what it promises."""
