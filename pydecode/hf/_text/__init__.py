"""Between text and tokens: prompts, chat, settings given as text, stop strings and the output."""
