"""What makes acting and learning fast on a CPU. Outside this package its caches are opaque."""
