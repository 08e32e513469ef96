"""What users pass, checked and made plain: scalars, arrays, token rows, settings and JSON."""
