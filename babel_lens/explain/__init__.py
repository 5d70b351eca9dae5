"""Behaviours and predictions: what a reading keeps of them, and what causes them."""
