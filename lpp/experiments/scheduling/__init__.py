"""Batch jobs: throughput under each policy."""
