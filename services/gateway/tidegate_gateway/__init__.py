"""The gateway: takes triggers over HTTP, projects their status and serves the API."""
