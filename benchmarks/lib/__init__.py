"""What the benchmarks share. None of it is a command."""
