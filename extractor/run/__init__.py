"""A run: the runner, the collector that gets its answers, and the directory that keeps them."""
