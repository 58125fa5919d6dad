"""The compiler's options."""
