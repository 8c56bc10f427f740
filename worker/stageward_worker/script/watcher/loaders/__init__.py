"""Finds the workers of a `DataLoader` that a script is waiting for."""
