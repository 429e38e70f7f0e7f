"""Planning: decides the order of the work and the place of each matrix, as data."""
