"""Per-example gradient backends. Each gives norms and weighted sums, and the trainer clips."""
