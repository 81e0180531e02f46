"""Sampling a model, and replaying its answers to read its logits and neurons."""
