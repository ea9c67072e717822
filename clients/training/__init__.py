"""A site's part in training: its examples, its rounds, algorithms' client halves, and scores."""
