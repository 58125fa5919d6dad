"""Converters that a program must ask for."""
