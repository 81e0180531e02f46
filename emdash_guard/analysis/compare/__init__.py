"""Finding which markers change from one model or training stage to the next."""
