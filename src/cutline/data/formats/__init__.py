"""One module for each dataset format. `registry` chooses among them."""
