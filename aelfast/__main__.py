"""`python -m aelfast`, which is also what `torchrun -m aelfast` starts."""

import sys

from aelfast.cli import main

sys.exit(main())
