"""The mathematics of the boosted model, over noisy sums. See docs/boosting.md."""
