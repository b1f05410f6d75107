"""Model definitions, their configurations and their stored formats."""
