#!/bin/sh
# The body arrives on standard input, and whatever is printed goes to the run's log.
echo "Told the $1 about trigger $TIDEGATE_TRIGGER_ID ($(wc -c | tr -d ' ') bytes)"
