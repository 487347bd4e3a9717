"""Each format besides text has a reader here, and `detect` tells the formats apart."""
