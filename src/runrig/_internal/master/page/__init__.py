"""The web page, and the private routes that it reads."""
