"""One reader per input format. `registry` has the table of formats."""
