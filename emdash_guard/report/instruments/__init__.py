"""Reports of `probe`, `patch` and `entropy`."""
