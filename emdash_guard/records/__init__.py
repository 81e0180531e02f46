"""Files of prompts and replies."""
