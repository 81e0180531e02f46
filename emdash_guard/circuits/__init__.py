"""Finding circuits, measuring them, and inducing a habit to study."""
