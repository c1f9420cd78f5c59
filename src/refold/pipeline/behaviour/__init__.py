"""Where two models differ apart from their weights, for `diff` and for `--average`."""
