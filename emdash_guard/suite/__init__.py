"""The typed suite, its assertions and its sampling plan."""
