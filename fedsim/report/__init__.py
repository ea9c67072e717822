"""What people read: HTML pages and their charts, notebook cells and the terminal."""
