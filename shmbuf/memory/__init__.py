"""An arena's file: its name, mapping, reservation, locks and collection."""
