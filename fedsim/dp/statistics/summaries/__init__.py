"""A study's summaries of its groups: Table 1, a comparison of two, and survival curves.

Each takes all its figures from one sum, so they are of the same sites whichever drop out. Their
intervals cover sampling and noise together.
"""
