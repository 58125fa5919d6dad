"""What operators are made from: the protocol, declarations, parameters and the registry."""
