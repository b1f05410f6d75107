"""Detection of copies and look-alikes among images."""
