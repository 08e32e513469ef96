"""A run's records: their stored format, and what they say of the model and the code."""
