import sys

from runrig._internal.cli import main

sys.exit(main())
