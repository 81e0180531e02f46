"""vLLM: what its plugin is told, how an engine is launched, and the in-process backend."""
