"""The Dagster layer. Assets call the engine's stages, and pass data through the store."""
