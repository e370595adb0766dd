"""Loads plug-ins, gathers the facts that they ask for, and runs check, fix, bench and undo."""
