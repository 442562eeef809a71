"""How well predictors perceive length."""
