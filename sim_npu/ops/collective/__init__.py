"""One rank's arithmetic in the operators that also communicate. Their calls do the rest."""
