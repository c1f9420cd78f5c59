def contents(path):
    """The bytes of a file, or of every file in a folder by its name there."""
    if path.is_file():
        return path.read_bytes()
    return {str(f.relative_to(path)): f.read_bytes() for f in path.rglob("*") if f.is_file()}
