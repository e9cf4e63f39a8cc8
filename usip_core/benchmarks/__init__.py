"""Speed benchmarks: `usip bench`."""
