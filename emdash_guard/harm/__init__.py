"""How far an edited model is from its base."""
