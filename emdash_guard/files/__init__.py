"""Reading users' YAML, prompt sets and response files."""
