"""The rows that the core keeps: their settings, their streams, their steps and their errors."""
