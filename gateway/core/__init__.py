"""Admission and routing as a state machine: no I/O, and the time is passed in."""
