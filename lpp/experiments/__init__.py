"""The stages and experiments: config in, rows out."""
