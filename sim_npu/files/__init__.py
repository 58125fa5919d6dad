"""Readers and writers of users' files. Import each module by name: most need no JAX.

Unreadable content raises `ValueError`, with the file's name first; the rest is `OSError`.
"""
