"""`mw.save` and `mw.load`."""
