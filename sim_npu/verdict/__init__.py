"""The verdict of a run: every process reports to a private folder, and the first one judges.

All of it needs only the standard library, so it serves programs that never import JAX or torch.
"""
