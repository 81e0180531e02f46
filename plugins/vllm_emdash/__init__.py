"""The vLLM plugin. It acts only in an engine started with `--load-format emdash`."""
