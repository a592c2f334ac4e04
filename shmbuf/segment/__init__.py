"""An arena's file: its name, header, pages and peers."""
