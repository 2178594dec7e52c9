"""Who is offered what, and who is preempted.

Nothing here reads a clock, a socket, a disk or a flag. The caller passes the time, and the plain
records of `settings`. There are three entrances:

- `allocator.Allocator` takes the events that bear on offers, and `decide` makes the offers;
- `preemption.preemptor.Preemptor` wins lent guarantees back, in rounds;
- `explain.Explanation` says why a request is not being offered.

Read `model` for the vocabulary, and then `allocator`. Each rule has one home:

| Question | Module |
|---|---|
| What may a role still have? Why does work wait for quota? | `quota` |
| What counts under a user limit, or the limit of a GPU model? | `holdings` |
| Who may borrow an idle guarantee? | `lending` |
| What is a dominant share? | `shares` |
| What does past usage make of weights and users' shares? | `fair_share` |
| Does it fit? | `resources.fitting` |
| Who holds what? | `ledger`, with each role's sums in `roles`, and a recount in `audit` |
| Who has held what, and which budgets are spent? | `usage` |
| What is being kept for one request? | `earmarks` |
| When is that given up to a running task's own jobs? | `waivers` |
| May this framework have this agent, and who goes first? | `offers` |
"""
