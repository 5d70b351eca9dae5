"""Concepts: pushes that are made from English, and dosed in nats."""
