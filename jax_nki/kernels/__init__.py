"""Plain NKI source. Nothing here imports anything but `nki` and its neighbours."""
