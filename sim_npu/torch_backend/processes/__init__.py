"""The stand-in in child processes, and the way back for their findings and traces."""
