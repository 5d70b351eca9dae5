"""A codec and its lexicon on a model: what jobs and instruments take."""
