"""Running the app in a terminal."""

import os
import sys

from tqdm import tqdm

from emdash_guard.dial.inspection import InspectOptions
from emdash_guard.dial.opening import Opened
from emdash_tui.app import InspectApp


def launch(options: InspectOptions | None, opened: Opened | None, prompt: str) -> None:
    # Loading draws progress bars. Making their lock may need the real stderr, which the app hides.
    tqdm.get_lock()
    app = InspectApp(options, opened, prompt)
    app.run()
    if not app.session.jobs.close():
        # A download or a load cannot be interrupted, and Python would abort on exit beside it.
        sys.stdout.flush()
        os._exit(app.return_code or 0)
    sys.exit(app.return_code)
