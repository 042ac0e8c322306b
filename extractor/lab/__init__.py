"""Demo, sweeps and grading: the only part of the client that may see true weights."""
