import sys

from cudacnn.cli.main import main

sys.exit(main())
