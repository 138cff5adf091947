"""`python -m wrapq`, the form that torchrun starts."""

import sys

from wrapq.cli import main

sys.exit(main())
