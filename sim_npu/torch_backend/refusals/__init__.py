"""What the stand-in refuses and reports. `explain` reads these, so they need no torch."""
