"""Chip profiles, run presets and case tables that ship with the package."""
