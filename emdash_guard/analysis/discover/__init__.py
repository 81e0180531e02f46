"""Finding the words, phrases and punctuation that a model uses more than a reference does."""
