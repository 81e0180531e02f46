"""Users' YAML, its errors, and markers files."""
