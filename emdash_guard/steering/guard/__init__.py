"""The guard: an automaton over tokens that keeps dashes out of prose."""
