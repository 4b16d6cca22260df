"""Input file formats. Each is translated into the model here; later stages are format-neutral."""
