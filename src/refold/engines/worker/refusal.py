"""The error that the worker raises on purpose."""


class RefusalError(Exception):
    """refold shows the message to its user as it is."""
