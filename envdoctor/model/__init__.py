"""Facts, findings, plans and reports: data, and no I/O."""
