"""What differs between Windows and the POSIX systems. Both modules define the same names.

Locks are portalocker's, and free space and ending a process are the standard library's.
"""

import sys

if sys.platform == "win32":
    from refold.storage.system.windows import *  # noqa: F403
else:
    from refold.storage.system.posix import *  # noqa: F403
