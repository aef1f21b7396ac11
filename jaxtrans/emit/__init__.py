"""What backends share to print source: names, templates, and a printer of Python."""
