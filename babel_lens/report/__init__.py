"""One HTML page about a lens."""
