"""Emission: records a plan as NKI instructions. It decides nothing but its scratch tiles."""
