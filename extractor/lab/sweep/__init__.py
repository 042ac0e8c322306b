"""Sweeps: spec -> grid -> trials on workers -> sweep directory. `extractor.report` reads that."""
