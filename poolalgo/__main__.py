import sys

from poolalgo.cli import main

sys.exit(main())
