"""Filtering logits before a token is drawn."""
