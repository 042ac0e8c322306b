"""Success rates and speeds. Run one as `python -m benchmarks.NAME` from the repository root."""
