"""Models: what every kind offers, one module per kind, the table of kinds, and model files."""
