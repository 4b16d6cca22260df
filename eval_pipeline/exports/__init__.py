"""Export results in Lightspeed's formats: files, SQL tables, Langfuse and MLflow."""
