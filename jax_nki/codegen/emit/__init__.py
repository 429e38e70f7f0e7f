"""Records a schedule as NKI calls."""
