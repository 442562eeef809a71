"""Rows in; tables, figures and W&B out."""
