"""The `tenure` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's handler would only set a flag, which the command never reads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(["tenure", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
