"""Vertical learning: parties that hold different columns of the same people.

`intersection`, `mechanisms`, `parts` and `holder` are the mathematics. `leading` and `lenders` are
the two sides of the conversation, which `line` carries, and `deployed` between machines.
`fedsim.workflows.vertical` has the calls that a user makes.
"""
