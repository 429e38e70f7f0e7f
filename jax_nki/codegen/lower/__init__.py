"""Lowering: translates a jaxpr into the graph."""
