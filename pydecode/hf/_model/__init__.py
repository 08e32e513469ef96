"""All that runs a transformers model: what it supports, the runners, its cache, and scoring."""
