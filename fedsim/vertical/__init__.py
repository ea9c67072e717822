"""Vertical learning: parties that hold different columns of the same people.

`mechanisms`, `parts` and `holder` are the mathematics, and `lenders` and `line` carry it between
the parties. `fedsim.workflows.vertical` has the two calls that a user makes.
"""
