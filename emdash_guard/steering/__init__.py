"""The circuit file, neuron addressing per architecture, and the guard."""
