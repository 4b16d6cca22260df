"""The fields of a case: their headers, their cell parsers and the checks that they imply."""
