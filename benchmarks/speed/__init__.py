"""Times rslossbench against baselines. docs/benchmarks/speed.md has the method and the results."""
