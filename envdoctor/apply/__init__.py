"""The steps that change the machine, the journal that records them, and undo."""
