"""The sub-commands, each a module or a folder of its name."""
