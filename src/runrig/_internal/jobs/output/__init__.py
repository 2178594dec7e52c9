"""A task's logs and results as a stream of frames. Agents make the stream, and clients read it.

`runrig run` imports this, so it uses only the cheap parts of the standard library.
"""
