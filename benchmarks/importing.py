"""What importing the package adds to importing geoopt: the median over fresh interpreters."""

import statistics
import subprocess
import sys

from .common import parser

PROGRAM = """
import time
start = time.perf_counter()
import geoopt
middle = time.perf_counter()
import manifold_caution
print(middle - start, time.perf_counter() - middle)
"""


def main() -> None:
    parser(__doc__).parse_args()
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(5)]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"Importing geoopt takes {theirs:.2f} s, and manifold_caution {ours:.2f} s more.")


if __name__ == "__main__":
    main()
