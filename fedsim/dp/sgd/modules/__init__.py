"""A user's own model and loss: copied, repaired, validated, and run on one unit at a time."""
