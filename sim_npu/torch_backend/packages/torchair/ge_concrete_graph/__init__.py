"""What turns a traced graph into one for the graph engine. None is turned here."""
