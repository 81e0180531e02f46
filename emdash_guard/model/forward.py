from emdash_guard.model.runner import ModelRunner as Forward

__all__ = ["Forward"]
