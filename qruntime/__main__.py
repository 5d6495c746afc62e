import sys

from qruntime._cli.main import main

sys.exit(main())
