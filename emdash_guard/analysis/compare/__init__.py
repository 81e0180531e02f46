"""Models side by side, and the data that trained them."""
