"""What the families share: the usual names, and the kinds of spelling."""
