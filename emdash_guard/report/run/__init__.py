"""The report of a gate run."""
