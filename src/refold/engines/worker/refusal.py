"""The errors that the worker raises on purpose."""


class RefusalError(Exception):
    """refold shows the message to its user as it is."""


class NoClassError(RefusalError):
    """transformers has no model for this config, though it may have one for its wrapper's."""
