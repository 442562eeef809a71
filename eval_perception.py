"""Score how well predictors perceive response length."""

import sys

from lpp.experiments.main import main

if __name__ == "__main__":
    main("eval_perception", sys.argv[1:])
