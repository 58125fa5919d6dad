"""What a whole model needs of a device, and how long the device would take."""
