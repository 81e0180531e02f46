"""The Textual app behind `emdash-guard inspect`. It shows what `emdash_guard.dial` computes."""
