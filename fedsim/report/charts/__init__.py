"""Charts: `kinds` describes them, `drawing` puts them on matplotlib, and `svg` into a page.

Only `kinds` is cheap to import, so the others are imported when a chart is drawn.
"""
