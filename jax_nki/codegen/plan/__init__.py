"""Planning: decides the order of the work, and where every matrix lives, once for all cores."""
