"""Pooling runs of tokens into entries, as DeepSeek-V4 and GLM-5.3-Flash do."""
