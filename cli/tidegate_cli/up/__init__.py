"""`tidegate up`: the supervisor and the embedded broker."""
