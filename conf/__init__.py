"""Hydra config groups; installed as `lpp.conf`."""
