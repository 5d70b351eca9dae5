"""The job that turns a codec's coordinates into a lexicon."""
