"""Natural sentences whose state carries the same thing as a direction."""
