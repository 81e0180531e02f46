"""Finding a circuit: scoring every neuron, choosing a few, and calibrating the dial."""
