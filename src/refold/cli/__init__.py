"""The command line. A command imports its machinery when it runs, so that `inspect` starts fast."""

import sys

# Ctrl-C may come before `main` is ready for it, and a compiled module prints it through this too.
_usual_hook = sys.excepthook
sys.excepthook = lambda kind, *rest: kind is KeyboardInterrupt or _usual_hook(kind, *rest)
