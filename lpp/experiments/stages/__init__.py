"""Stages 1 and 2, which most experiments need: response lengths, and trained predictors."""
