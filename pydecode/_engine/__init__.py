"""Decoding, from a call to its results: requests, searches and the scheduler. No torch."""
