"""Speed benchmarks. Run one from the repository's root, as in `python -m benchmarks.speed`."""
