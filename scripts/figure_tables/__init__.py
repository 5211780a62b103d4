"""The tables of docs/performance.md. Each is a function that measures through a `Run`, and returns its rows."""
