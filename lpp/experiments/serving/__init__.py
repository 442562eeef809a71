"""Requests that arrive over time: latency under each order and each router."""
