"""SAE-Lens dictionaries: spliced into a model, and set beside codecs. It is optional."""
