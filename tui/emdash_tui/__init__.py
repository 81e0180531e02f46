"""The Textual app behind `emdash-guard inspect`. It shows figures; the library makes them."""
