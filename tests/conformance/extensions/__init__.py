"""Black-box tests of what Runrig adds to the v1 APIs."""
