"""Finding the neurons behind a habit, and fitting a circuit."""
