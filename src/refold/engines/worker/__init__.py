"""The worker: it runs stock transformers on weights that refold sends it, one matrix at a time.

It lives in a process of its own, perhaps under another Python, so of refold it imports only
`engines.channel`. It names no family. Each weight is a lazy tensor, and each batch runs the model's
own `forward` in a thread that waits before every product with a weight.

refold sends one message with the task. From then on the worker asks, and refold answers.
"""
