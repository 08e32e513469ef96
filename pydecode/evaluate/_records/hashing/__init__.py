"""How a user's code is taken apart for its fingerprint. Stored runs hold what comes out."""
