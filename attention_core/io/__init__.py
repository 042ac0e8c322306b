"""Files, locks and the console."""
