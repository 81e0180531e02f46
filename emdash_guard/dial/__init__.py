"""The model's side of `emdash-guard inspect`: reading a circuit at each token of a response."""
