"""What a circuit does on held-out prompts and text, beside the controls."""
