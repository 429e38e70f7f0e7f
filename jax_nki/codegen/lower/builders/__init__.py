"""Builds graph nodes for operations on arrays. The rules call these; they know no jaxprs."""
