import argparse
import itertools
import time

from tests import fuzz
from tests.fuzz.run import failure

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=fuzz.__doc__)
parser.add_argument("--backend", choices=["numpy", "cuda"], default="numpy", help="cuda is the harness without a GPU")
parser.add_argument("--seconds", type=float, default=60)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--cases", type=int, help="stop after this many")
arguments = parser.parse_args()

end, ran, failed = time.monotonic() + arguments.seconds, 0, 0
for seed in itertools.islice(itertools.count(arguments.first), arguments.cases):
    if report := failure(seed, arguments.backend):
        print(report, flush=True)
    ran, failed = ran + 1, failed + bool(report)
    if time.monotonic() > end:
        break
print(f"{ran:,} cases on {arguments.backend}, from seed {arguments.first}: {failed} failed")
raise SystemExit(bool(failed))
