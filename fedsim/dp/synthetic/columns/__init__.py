"""From a table's columns to the cells that a joint model covers, and from cells back to values."""
