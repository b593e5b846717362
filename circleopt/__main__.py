import sys

from circleopt.cli import main

sys.exit(main())
