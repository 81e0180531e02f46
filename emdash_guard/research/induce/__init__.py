"""Fine-tuning a habit into a model, to study it."""
