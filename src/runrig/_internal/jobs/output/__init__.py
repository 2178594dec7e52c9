"""A task's logs and results as a stream of frames. Agents make the stream, and clients read it.

Start at `frames`, the format. `sources` reads a disk into it, safely, with `links` and `trees`.
`runrig run` imports this, so it uses only the cheap parts of the standard library.
"""
