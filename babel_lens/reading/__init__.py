"""What is in the stream here: a text as channels, and back again."""
