"""The mathematics of calibrated training, the default for tables. See docs/defaults.md.

Around its rounds of DP-SGD it reads rows through one kind of noisy sum, the `RowSum`.
"""
