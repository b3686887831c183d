"""Tells a file that is being written from one that has been edited."""

# A file that looks half saved gets this long to become whole, before it is taken as meant.
CUT_SECONDS = 5.0


def is_cut(old: bytes, new: bytes) -> bool:
    """The save may hold an edit as well, so it need not be a start of the old file."""
    if old.rstrip().startswith(new) and new != old.rstrip() and new[-1:] != b"\n":
        return True
    was, is_now = old.rstrip().splitlines(), new.rstrip().splitlines()
    if was[-1:] == is_now[-1:]:
        return len(is_now) < len(was) and was[: len(is_now)] == is_now
    # An edit above the cut may have added lines, but the file then ends in one of its old lines.
    ends_early = bool(is_now) and is_now[-1] in was[:-1] and was[-1] not in is_now
    return len(is_now) < len(was) or ends_early or (old.endswith(b"\n") and new[-1:] != b"\n")
