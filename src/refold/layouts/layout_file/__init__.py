"""Layouts that users write: a YAML file with a table like the built-in ones."""
