#!/bin/sh
# Put your own deployment here. A non-zero exit stops the flow at this push.
set -eu
echo "Deploying $1"
