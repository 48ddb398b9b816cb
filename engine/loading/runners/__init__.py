"""Plans where a network runs, and builds its runner, its cache and its loop."""
