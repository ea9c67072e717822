"""The synthesisers. Each turns noisy marginals, or DP-SGD steps, into a joint model of cells."""
