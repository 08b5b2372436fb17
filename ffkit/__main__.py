import os
import sys

from ffkit.cli import main

try:
    main(prog_name="ffkit")
except SystemExit as exit_request:
    # Under torchrun, an error leaves the process group alive, and its threads can abort or hang a normal exit.
    if isinstance(exit_request.code, int) and exit_request.code and os.environ.get("WORLD_SIZE", "1") != "1":
        sys.stdout.flush()
        os._exit(exit_request.code)
    raise
