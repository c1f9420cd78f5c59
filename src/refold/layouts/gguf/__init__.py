"""`gguf`: the models that llama.cpp runs."""
