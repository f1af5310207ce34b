import sys

from fusedlab.cli import main

sys.exit(main())
