"""The speak test: write a state from text, transplant it, and steer it."""
