"""Stages 1 and 2: sample response lengths, and train a predictor on them."""

import sys

from lpp.experiments.main import main

if __name__ == "__main__":
    main("train_predictor", sys.argv[1:])
