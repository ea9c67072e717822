"""Training, as the coordinator runs it: discovery, Flower rounds, calibration and a score."""
