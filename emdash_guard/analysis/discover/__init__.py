"""Finding a model's habits with no list: what it overuses against a reference."""
