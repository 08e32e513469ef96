"""The tests of pydecode."""
