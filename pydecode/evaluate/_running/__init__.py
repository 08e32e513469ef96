"""Running: from prompts and configs to records, in one process or on Ray."""
