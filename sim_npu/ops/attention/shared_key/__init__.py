"""DeepSeek-V4's attention, in which one row is both key and value."""
