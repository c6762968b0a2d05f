"""All that needs torch: from a module to a graph."""
