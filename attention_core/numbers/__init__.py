"""Numbers: exact decimals, number formats, and links to probabilities."""
