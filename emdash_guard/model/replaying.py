from emdash_guard.model.loading import require_room, vocabulary_digest

__all__ = ["require_room", "vocabulary_digest"]
