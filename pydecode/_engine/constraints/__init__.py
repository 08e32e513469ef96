"""What binds a row's tokens: grammars and token healing."""
