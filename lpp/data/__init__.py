"""Prompts, recorded lengths and request traces, as plain records."""
