"""Reading prompts: from a file or a container to checked rows."""
