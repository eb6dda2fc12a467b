"""Pure readers of other programs' files and output."""
