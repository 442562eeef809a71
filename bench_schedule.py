"""Stage 3: scheduling and routing benchmarks. Try `+exp=ablation`."""

import sys

from lpp.experiments.main import main

if __name__ == "__main__":
    main("bench_schedule", sys.argv[1:])
