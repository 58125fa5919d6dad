"""Streams, events and captures, and the scheduler that runs their tasks."""
