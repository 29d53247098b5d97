"""Image preprocessing: from a decoded file to the encoder's input views."""
