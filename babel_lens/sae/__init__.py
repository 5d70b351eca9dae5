"""SAE-Lens dictionaries: spliced in, priced, and tried as channels."""
