"""`codebook`: a GGUF unpacked into plain arrays that torch can load and train."""
