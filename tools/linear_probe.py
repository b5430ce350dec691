"""The same as `dist-la eval linear`: python tools/linear_probe.py ENCODER [key=value ...]"""

import sys

from dist_la.cli import main

if __name__ == "__main__":
    main(["eval", "linear", *sys.argv[1:]])
