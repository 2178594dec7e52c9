"""`runrig simulate`: replaying a trace through the real job queue and the real master.

`cluster` joins the two cores and some model agents on a virtual clock, and `driver` feeds it the
trace. `scenario` says what is tried, and how a trace's job becomes a job of the queue. `report` and
`chart` show the result. Nothing here decides what starts when. Start with `driver`.
"""
