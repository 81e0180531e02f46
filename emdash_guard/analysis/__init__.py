"""What responses and training data say about habits, outside the gate."""
