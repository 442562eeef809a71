"""Both papers' tables and figures in one run."""
