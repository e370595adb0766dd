"""Everything that reads the machine. Each function under @fact finds out one fact."""
