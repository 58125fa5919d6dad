"""Inductor generates no code for the simulated device."""
