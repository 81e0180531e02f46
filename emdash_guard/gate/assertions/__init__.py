"""Each assertion: its keys in a suite, the groups of prompts it needs, and its checks."""
