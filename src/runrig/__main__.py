import sys

from runrig.cli import main

sys.exit(main())
