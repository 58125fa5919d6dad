"""The converters of single calls."""
