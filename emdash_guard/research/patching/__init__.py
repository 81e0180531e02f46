"""Where an instruction takes effect, and what feeds a circuit."""
