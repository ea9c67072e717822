"""Graphical models of cells: their shape, fitting them to noisy marginals, and sampling."""
