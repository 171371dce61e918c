"""Speed, as ratios to peers measured in the same run. Run `python -m benchmarks`."""
