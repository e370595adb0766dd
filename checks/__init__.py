"""The built-in checks, one file a topic. A check's docstring explains its finding."""
