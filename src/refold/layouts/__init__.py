"""How each trainer and server stores a model: names, axis orders, config keys and files."""
