"""The page that is drawn from a sweep's tables."""
