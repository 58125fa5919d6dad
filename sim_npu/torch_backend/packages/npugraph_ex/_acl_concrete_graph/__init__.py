"""What the compiler does with a graph whose shapes are known."""
