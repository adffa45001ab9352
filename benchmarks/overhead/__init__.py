"""Training time under each tool, as a ratio to bare training: `python -m benchmarks.overhead`."""
