"""A duplex connection: numbered byte streams and messages, both ways, on one upgraded connection.

`protocol` has the rules without I/O. `blocking` is a client's end, and `asynchronous` a server's.
"""
