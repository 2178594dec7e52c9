"""Who a caller is, and what they may do.

Start with `acls`, which decides what a `Caller` may do, and `authorized_view`, which applies that
to reads; the cores import only those two. `login` is a client's side of authentication.
`credentials`, `tokens` and `local_users` are a server's, and `net.http_server.guard` applies them
to a request. A job's task calls its cluster with `task_login`, showing one of `task_tokens`.
"""
