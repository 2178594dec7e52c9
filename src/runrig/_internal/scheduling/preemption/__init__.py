"""Winning back what was lent, and gathering room for large requests. Nothing here reads a clock."""
