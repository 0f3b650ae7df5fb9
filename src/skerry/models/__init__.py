"""Models: `registry` finds one, `spec` says what it is without building it, and `build` puts it on the ranks."""
