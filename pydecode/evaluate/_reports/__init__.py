"""Reports: marking each record's answer, and the figures that follow from the marks."""
