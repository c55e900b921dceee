"""The daemon of feeds that name no server: `python -m actfeed_server.app.private FOLDER`.

It listens on a socket in FOLDER, which only its user can enter. Each line on standard input is a
memory budget and a serial number, echoed once the budget holds. The input ends when the parent
does, however that happens, and so does the daemon.
"""

import logging
import os
import shutil
import sys

from actfeed_proto.errors import Error
from actfeed_server.app.config import read_options_from
from actfeed_server.app.daemon import Daemon
from actfeed_server.app.process import tune_process
from actfeed_server.app.settings import Settings
from actfeed_storage.files import close_idle_files


def main(folder: str) -> None:
    try:
        tune_process()
        # A program that fetches cloud credentials inherits standard input, and may read it.
        requests = os.fdopen(os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        # Standard error is the trainer's, whose feeds already get every warning and refusal.
        logging.getLogger("actfeed_server").setLevel(logging.ERROR)
        read = read_options_from(os.environ)
        daemon = Daemon(Settings(None, f"unix:{folder}/socket", None, read=read))
        for line in requests:
            budget = int(line.split()[0])
            daemon.engine.budget.resize(budget)
            if not budget:  # No feed is open, and the user may now delete a store.
                close_idle_files()
            os.write(sys.stdout.fileno(), line.encode())  # Whole, so the parent reads no half line.
    except Error as error:
        sys.exit(f"error: {error}")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # Nobody is left to wait for a read that hangs.


if __name__ == "__main__":
    main(sys.argv[1])
