import sys

from gateway.tools.helper.main import main

sys.exit(main())
