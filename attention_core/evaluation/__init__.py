"""A model's outputs: in floats, exactly, and rounded by whichever of the two is enough."""
