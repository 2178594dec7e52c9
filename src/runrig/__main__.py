import sys

from runrig._cli import main

sys.exit(main())
