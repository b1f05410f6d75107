"""Writing captions into a copy of a spreadsheet, with everything else preserved."""
