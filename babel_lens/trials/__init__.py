"""The gloss test, the battery and the edit test, for directions of any origin."""
