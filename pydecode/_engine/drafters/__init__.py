"""What guesses a row's next tokens: prompt lookup, a draft model, or a copy of the model itself."""
