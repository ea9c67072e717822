"""An audit as a page, and as lines in the terminal."""
