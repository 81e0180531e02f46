"""The pytest plugin of emdash-guard."""
