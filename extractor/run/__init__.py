"""A run: its methods and their driver, the collector of its answers, and its directory."""
