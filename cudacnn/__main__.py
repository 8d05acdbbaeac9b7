import sys

from cudacnn.cli import main

sys.exit(main())
