"""Modules that have an effect when they are imported."""
