"""`python -m acktr`."""

import sys

from acktr.cli.main import main

sys.exit(main())
