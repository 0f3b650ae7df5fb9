"""Models: `spec` says what one is, without building it; `build` puts it on an island's ranks."""
