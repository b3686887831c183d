"""Explains why a script cannot start, since the system's own error blames the wrong thing."""

import codecs
import os
import re
import shutil
import sys
from pathlib import Path

_HEAD_BYTES = 512
_UTF_16_STARTS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"#\0!\0", b"\0#\0!")
# These take a carriage return among their switches for a space, so such a script does start.
_TOLERATES_CR = re.compile(rb"/env\s+-S|/(perl|ruby)[\d.]*[ \t]+-")


def fault(program: Path) -> str | None:
    """Gives what keeps the program from starting here, in words that follow its name."""
    return text_fault(program) or _interpreter_fault(_head(program))


def text_fault(program: Path) -> str | None:
    """Gives only a fault of the file itself, which it would have on any machine."""
    head = _head(program)
    if head is None:
        return None
    if head.startswith(_UTF_16_STARTS):
        return "is saved as UTF-16; save it as UTF-8 without a byte-order mark"
    if head.startswith(codecs.BOM_UTF8):
        also = ", and with LF line ends instead of CRLF" if b"\r" in head else ""
        return f"starts with a byte-order mark (BOM); save it as UTF-8 without one{also}"
    if not head.startswith(b"#!"):
        # A compiled program has a zero byte near its start, and needs no such line.
        return None if b"\0" in head else 'does not start with a #! line; add one, as "#!/bin/sh"'
    line = head.partition(b"\n")[0]
    if b"\r" in line and not _TOLERATES_CR.search(line):
        return "has Windows (CRLF) or CR line ends; save it with LF line ends"
    return None if line[2:].strip() else "names no interpreter in its #! line"


def _interpreter_fault(head: bytes | None) -> str | None:
    if not (head and (line := re.match(rb"#!([^\n\0]*)", head)) and line[1].strip()):
        return None
    interpreter, *rest = map(os.fsdecode, line[1].strip().split(maxsplit=1))
    # The system does not look for the interpreter on PATH. Only env does that.
    if not shutil.which(Path(interpreter).absolute()):
        return f"names {interpreter!r} in its #! line, which is missing or not executable"
    if Path(interpreter).name != "env" or not rest:
        return None
    words = rest[0].split()
    if words[:1] == ["-S"]:
        words = words[1:]
    elif len(words) > 1 and sys.platform == "linux" and not words[0].startswith("-"):
        return f'gives env {rest[0]!r} as one name in its #! line; write "env -S" to split it'
    # After a switch or an assignment, it is unknown where env looks.
    if not words or words[0].startswith("-") or "=" in words[0] or shutil.which(words[0]):
        return None
    return f"names {words[0]!r} in its #! line, which is not on PATH"


def _head(program: Path) -> bytes | None:
    try:
        if not program.is_file():
            return None
        with program.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return None
