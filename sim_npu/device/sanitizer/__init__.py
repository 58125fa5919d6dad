"""The checks that every task meets, and what becomes of their findings."""
