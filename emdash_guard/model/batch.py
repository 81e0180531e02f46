from emdash_guard.model.decoding import Observer

__all__ = ["Observer"]
