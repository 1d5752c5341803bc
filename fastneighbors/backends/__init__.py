"""Search algorithms. Each backend holds settings and builds a `Searcher`."""
