"""Edit a graph: work out its shapes, fold it, and write new nodes."""
