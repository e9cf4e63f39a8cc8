import sys

from usip_core.cli import main

sys.exit(main())
