"""Streams recorded from real servers."""

from pathlib import Path

WIRE = Path(__file__).with_name("wire")


def recording(name):
    """Its body, without the response's head."""
    data = (WIRE / f"{name}.txt").read_bytes()
    return data.partition(b"\r\n\r\n")[2] if data.startswith(b"HTTP/") else data


def events_of(name):
    return [event + b"\n\n" for event in recording(name).split(b"\n\n") if event]
