"""NKI's programming interface, recording a `Program` instead of compiling one."""
