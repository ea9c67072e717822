"""`report.html`: a run, for the analyst who holds its rows. `page` puts the sections together."""
