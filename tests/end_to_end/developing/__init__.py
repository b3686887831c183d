"""The developer's loop, and the pages that teach it."""
