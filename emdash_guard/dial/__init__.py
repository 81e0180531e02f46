"""Reading a circuit token by token: every figure that `emdash-guard inspect` shows."""
