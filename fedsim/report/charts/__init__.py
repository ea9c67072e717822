"""`drawing` puts a chart on matplotlib, and `svg` into a page. Import them only to draw."""
