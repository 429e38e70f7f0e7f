"""`python -m jax_nki check`: runs every op on the devices present, and reports what it finds."""
