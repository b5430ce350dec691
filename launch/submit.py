"""The same as `dist-la submit`: python launch/submit.py PROFILE JOB... [--dry-run]"""

import sys

from dist_la.cli import main

if __name__ == "__main__":
    main(["submit", *sys.argv[1:]])
