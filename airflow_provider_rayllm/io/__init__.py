"""Where rows come from and answers go: stores, sources, sinks, tables, images and recordings."""
