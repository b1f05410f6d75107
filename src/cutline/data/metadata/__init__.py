"""The descriptions and other fields that photo software stores in or beside an image."""
