"""`python -m acktr`."""

import os
import sys

# Python has put the current folder first, where a downloaded run's files would stand in for any module.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from acktr.cli.main import main

sys.exit(main())
