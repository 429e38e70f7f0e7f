"""Passes from jaxpr to jaxpr, and the tools to write them. Nothing here knows about NKI.

`codegen/pipeline.py` lists the passes in the order in which the compiler runs them. Most use
`inlining.substitute`, which edits equations without tracing; `Interpreter` traces them again.
"""
