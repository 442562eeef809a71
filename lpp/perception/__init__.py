"""Predictors of response length, their training and their metrics."""

from lpp.perception.predictor import Predictor
from lpp.perception.saved import load_predictor, train_predictor

__all__ = ["Predictor", "load_predictor", "train_predictor"]
