"""Which weights a reset takes: paths, patterns and rates."""
