"""Evaluations: many prompts, under recorded settings, repeatably."""
