"""Arrays and their operations, spelled in the graph's nodes. Nothing here knows of jaxprs."""
