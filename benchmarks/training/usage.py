"""Runs a command, and prints its CPU time and peak memory as a last line of JSON.

A child's peak memory starts at its parent's, so this small process stands between the two.
"""

import json
import resource
import subprocess
import sys

if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(json.dumps({"seconds": usage.ru_utime + usage.ru_stime, "megabytes": usage.ru_maxrss / 1e3}))
