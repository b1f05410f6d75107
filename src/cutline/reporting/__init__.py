"""HTML rendering and the templates that every report shares."""
