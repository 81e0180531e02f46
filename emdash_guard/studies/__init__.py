"""The research commands: inducing a habit, probing, patching and entropy."""
