"""DeepSeek-V3.2's sparse attention: an indexer picks positions, and attention reads those."""
