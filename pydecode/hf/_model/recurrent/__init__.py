"""Where the packed tokens of a hybrid model meet outside attention: convolutions, recurrences."""
