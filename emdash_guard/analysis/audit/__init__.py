"""Which marks preference or SFT data would teach."""
