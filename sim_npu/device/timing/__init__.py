"""Estimates of the device's time, and traces."""
